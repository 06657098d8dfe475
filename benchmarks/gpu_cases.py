"""GPU benchmarks on random weights in the shapes of Llama-3.1-8B, GPT-2 and GPT-J."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
import transformers
from measure import PeakMemory, measure_seconds
from patching import IOI
from sweeps import measure_capture
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import interact
from interact.engine import Engine, Intervention, Precision, Prompts, Scoring
from interact.engine.eager.backend import EagerBackend
from interact.engine.memory.budget import MemoryBudget
from interact.engine.scheduler import schedule_interventions
from interact.engine.tree.backend import TreeBackend
from interact.models.devices import get_default_device

LLAMA_SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SHAPES = {"llama": LLAMA_SHAPE, "gpt2": {}, "gptj": {}}
"""The default configurations of GPT-2 and GPT-J have the real shapes."""
TASK_COUNT = 18
NAME_COUNT = 50
"""The head scan has NAME_COUNT² × 2 = 5,000 pairs of prompts."""


def save_checkpoint(architecture, directory):
    """Save random weights and a tokenizer for `architecture`, unless an earlier group has."""
    if Path(directory).exists():
        return
    config = transformers.AutoConfig.for_model(architecture, **SHAPES[architecture])
    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    text = files("interact.paper").joinpath("domains.toml").read_text(encoding="utf-8")
    words.train_from_iterator(
        [text, "a", IOI, *_list_names("a"), *_list_names("b")],
        trainers.WordLevelTrainer(special_tokens=["<s>", "<unk>"]),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="<s>").save_pretrained(
        directory
    )
    torch.manual_seed(0)
    with torch.device(get_default_device()):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)


def _list_names(letter):
    return [f"{letter}{number}" for number in range(NAME_COUNT)]


def benchmark_head_scan(directory, backend):
    """Time the total effect of each GPT-2 head. Each pair is patched in both directions."""
    model = interact.load_model(directory, backend=backend)
    design = interact.Design(
        IOI.replace("store", "{place}"),
        factors={
            "A": _list_names("a"),
            "B": _list_names("b"),
            "place": ["store", "a"],
            "repeated": ["first", "second"],
        },
        slots={"S": lambda A, B, repeated: A if repeated == "first" else B},
        answer=lambda A, B, repeated: B if repeated == "first" else A,
        foil="S",
        space=True,
    )
    seconds, frame = measure_seconds(
        lambda: interact.Study(model, design, progress=False).patch("repeated", components="heads")
    )
    return {"heads": len(frame), "pairs": design.size // 2, "s, with the capture": seconds}


def benchmark_task_heads(directory, backend):
    """Time the function-vector scan of GPT-J's heads, on 25 ten-shot prompts per task, including the head means."""
    model = interact.load_model(directory, backend=backend)
    inputs = [f"{first} {second}" for first in _list_names("a") for second in _list_names("b")][:100]
    outputs = np.random.default_rng(0).choice(_list_names("b"), (TASK_COUNT, len(inputs)))
    tasks = [
        interact.fv.Task(str(index), zip(inputs, answers, strict=True), "from {x} to")
        for index, answers in enumerate(outputs)
    ]
    seconds, frame = measure_seconds(interact.fv.Study(model, tasks, progress=False).heads)
    return {"heads": len(frame) // TASK_COUNT, "s, with the capture": seconds}


def benchmark_positions_and_trace(directory, backend):
    """Time patching at every layer and token, and the trace, on one replicate of months."""
    model = interact.load_model(directory, backend=backend)
    study, capture = measure_capture(model, interact.domain("months", model, replicates=1))
    calls = {
        "position map": lambda: study.patch("B", at="all"),
        "trace": lambda: study.trace(verify=0),
        "trace with edges": lambda: study.trace(verify=0, edges=True),
    }
    with PeakMemory() as peak:
        seconds = {f"{title}, s": measure_seconds(call)[0] for title, call in calls.items()}
    return {"capture, s": capture} | seconds | {"peak, GB": peak.gigabytes}


def benchmark_main_text(directory, backend):
    """Time the ablation, replacement and steering sweeps on 10 replicates of months, over all layers."""
    model = interact.load_model(directory, backend=backend)
    study = interact.Study(model, interact.domain("months", model, replicates=10), progress=False)
    with PeakMemory() as peak:
        seconds = {
            f"{sweep.__name__}, s": measure_seconds(sweep)[0] for sweep in (study.ablate, study.replace, study.steer)
        }
    return seconds | {"total, s": sum(seconds.values()), "peak, GB": peak.gigabytes}


def measure_rounding_error(directory, backend):
    """Measure the error of each backend's bfloat16 logits against the eager backend's float32 logits."""
    logits = []
    for dtype, backend_types in [("float32", [EagerBackend]), ("bfloat16", [EagerBackend, TreeBackend])]:
        model = interact.load_model(directory, backend=backend, dtype=dtype)
        prompts = Prompts(interact.Study(model, interact.domain("months", model, 1)).prompts().token_ids[:256])
        logits += [_compute_first_logits(model, backend_type, prompts) for backend_type in backend_types]
        del model
    plain, fast = (float(np.linalg.norm(actual - logits[0]) / np.linalg.norm(logits[0])) for actual in logits[1:])
    return {"plain path's error": plain, "fast path's error": fast, "fast / plain": fast / plain}


def _compute_first_logits(model, backend_type, prompts):
    tokens = np.arange(1000)
    unedited = Intervention(np.arange(len(prompts)), targets=np.tile(tokens, (len(prompts), 1)))
    with Engine(model).open_session() as adapter:
        backend = backend_type(adapter, MemoryBudget(adapter), prompts, Precision.NATIVE, step_count=1)
        (scores,) = schedule_interventions(backend, [unedited], Scoring.from_tokens(tokens))
    return scores.log_prob - scores.log_prob.mean(1, keepdims=True)
