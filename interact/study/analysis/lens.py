"""The logit lens on a term: the top tokens of the centroid of each class of its relation."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interact.anova import Clusters
from interact.anova.energy import compute_rounding_energy
from interact.anova.terms import compute_squared_norms
from interact.design.labels.relations import Labels
from interact.engine import LENS_MAX_RANK, compute_lens_ranks
from interact.errors import UnsupportedError
from interact.runtime.results import format_lens_tokens, stack_results
from interact.storage.store import Columns
from interact.study.analysis.geometry import resolve_relation
from interact.study.core.context import Context, run_measurements
from interact.study.core.locations import Location
from interact.study.core.noise import REASON_COLUMN, format_noise_reasons
from interact.tokenization.tokenizer import ModelTokenizer

NO_ANSWER = -1


def compute_lens(
    context: Context, terms: list[str], relation: Any, locations: list[Location], keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Return the top tokens of each class centroid of `terms`. `relation=None` selects each term's default labels."""
    frames = []
    for term in map(context.terms.resolve_single, terms):
        labels = _get_default_labels(context, term) if relation is None else resolve_relation(context, relation, keep)
        frames.append(
            _compute_term_lens(context, term, labels, context.filter_nonzero_locations(locations, term), keep)
        )
    return pd.concat(frames)


def _get_default_labels(context: Context, term: str) -> Labels:
    """Return the labels that group the vectors of `term`. A main effect is grouped by its factor's values."""
    axes = context.terms.get_axes(term)
    if labels := context.terms.labels.get(term) or context.terms.get_default_relation(term):
        return labels
    if len(axes) > 1:
        raise UnsupportedError(f"{term} has no relation to group its vectors by. Give one with relation=.")
    return context.design.compute_labels(context.design.names[axes[0]])


def _compute_term_lens(
    context: Context, term: str, labels: Labels, locations: list[Location], keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Return the lens rows of `term`: one for each location and class of `labels`."""
    present_codes = np.unique(labels.codes[keep.numpy()])
    answer_codes = _get_class_answers(context, labels, present_codes, keep)
    arguments: dict[str, Any] = {"term": term, "codes": labels.codes, "keep": keep, "answer_codes": answer_codes}
    specs = [
        context.build_spec(
            _measure_centroids,
            location,
            {"term": term, "relation": labels.name},
            tokenizer=context.tokens.tokenizer,
            **arguments,
        )
        for location in locations
    ]
    results = run_measurements(context, "lens", specs)
    frame = stack_results(results, label=[str(labels.classes[code]) for code in present_codes])
    answer_texts = (
        {replicate: context.answers.format_classes(replicate) for replicate in set(frame.replicate)}
        if context.design.answers
        else {}
    )
    row_keys = zip(frame.replicate, np.resize(answer_codes, len(frame)), strict=True)
    answer_column = [None if code == NO_ANSWER else str(answer_texts[replicate][code]) for replicate, code in row_keys]
    return frame.assign(
        answer=answer_column, top10=(frame["rank"] <= LENS_MAX_RANK).astype(float).where(frame["rank"].notna())
    )


def _measure_centroids(
    context: Context,
    location: Location,
    term: str,
    codes: Int[np.ndarray, "*cells"],
    keep: Bool[Tensor, "*cells"],
    answer_codes: Int[np.ndarray, " label"],
    tokenizer: ModelTokenizer,
) -> Columns:
    """Return the top tokens of the centroid of each class of `codes`, and the rank of its answer."""
    adapter = context.call.adapter
    present_codes = np.unique(codes[keep.numpy()])
    terms = context.activations.read_terms(location.address)
    clusters = Clusters(torch.tensor(codes)[None], keep, context.design.shape)
    centroids = clusters.centroids(terms[term].expand(*context.design.shape, -1))[0, present_codes.tolist()]
    # The final norm would scale rounding error up to the magnitude of a real signal.
    has_signal = (compute_squared_norms(centroids) > compute_rounding_energy(terms, keep)).cpu().numpy()
    has_signal &= ~context.noise.measure_address(location.address, [term], keep).is_noise[0]
    rank = np.full(len(present_codes), np.nan)
    if (answer_codes != NO_ANSWER).any():
        trie = context.tokens.get_answer_trie(location.replicate)
        first_tokens = np.array([tokens[0] for tokens in trie.scored_tokens])[trie.set_members[answer_codes]]
        is_blank = np.array(
            [any(map(str.isspace, context.tokens.decode_tokens(token_group))) for token_group in first_tokens]
        )
        # A first token that all answers share identifies none of them.
        is_shared = len({tokens[0] for tokens in trie.scored_tokens if tokens}) == 1
        has_rank = has_signal & (answer_codes != NO_ANSWER) & ~is_blank & (not is_shared)
        rank[has_rank] = compute_lens_ranks(adapter, centroids, first_tokens[:, None])[has_rank, 0]
    return {
        "tokens": np.where(has_signal, format_lens_tokens(adapter, tokenizer, centroids), "[]"),
        "rank": rank,
        REASON_COLUMN: format_noise_reasons(~has_signal),
    }


def _get_class_answers(
    context: Context, labels: Labels, present_codes: Int[np.ndarray, " label"], keep: Bool[Tensor, "*cells"]
) -> Int[np.ndarray, " label"]:
    """Return each class's answer index, or `NO_ANSWER` unless all its prompts in `keep` have the same answer."""
    if context.design.answers is None:
        return np.full(len(present_codes), NO_ANSWER)
    is_kept = keep.numpy()
    by_label = pd.Series(context.answers.codes[is_kept]).groupby(labels.codes[is_kept])
    return by_label.first().where(by_label.nunique() == 1, NO_ANSWER).to_numpy()
