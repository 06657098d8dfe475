"""Execution engine for prompts that share prefixes: activation reads, interventions, scoring and generation.

It is independent of the ANOVA code. Other packages import only the names exported here.
"""

from interact.engine.backend import Precision
from interact.engine.edges import EdgeEstimator
from interact.engine.engine import Engine
from interact.engine.indexing import copy_to_device
from interact.engine.interventions import LAST_TOKEN, Edit, EditKind, Intervention, Position, Recording, Site
from interact.engine.objective import Gradient, Objective
from interact.engine.prompts import Prompts
from interact.engine.readout.answer_trie import UNSCORED, AnswerTrie
from interact.engine.readout.generation import GeneratedTokens, GreedyDecoding
from interact.engine.readout.lens import LENS_MAX_RANK, compute_lens_ranks, compute_lens_top_tokens
from interact.engine.readout.scoring import Metrics, Scores, Scoring
from interact.engine.scheduler import Readout, Schedule, Shard, merge_shard_results

__all__ = [
    "LAST_TOKEN",
    "LENS_MAX_RANK",
    "UNSCORED",
    "AnswerTrie",
    "EdgeEstimator",
    "Edit",
    "EditKind",
    "Engine",
    "GeneratedTokens",
    "Gradient",
    "GreedyDecoding",
    "Intervention",
    "Metrics",
    "Objective",
    "Position",
    "Precision",
    "Prompts",
    "Readout",
    "Recording",
    "Schedule",
    "Scores",
    "Scoring",
    "Shard",
    "Site",
    "compute_lens_ranks",
    "compute_lens_top_tokens",
    "copy_to_device",
    "merge_shard_results",
]
