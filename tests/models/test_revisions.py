"""Revisions of a hub repository, served from a cache directory that the tests create."""

import hashlib

import huggingface_hub
import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers

import interact
from interact import plot

REPOSITORY_NAME = "owner/model"
SEEDS = {"main": 0, "step512": 1, "step1000": 2}
TOKEN_IDS = torch.arange(1, 9)[None]


def create_snapshot(cache_directory, name, revision):
    repository = cache_directory / f"models--{name.replace('/', '--')}"
    commit_hash = hashlib.sha1(revision.encode()).hexdigest()
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit_hash)
    return repository / "snapshots" / commit_hash


def create_adapter(seed):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft_model = peft.get_peft_model(tiny.make_hf_model(tiny.make_config("llama"), seed), config, revision="step512")
    peft_model.peft_config["default"].base_model_name_or_path = REPOSITORY_NAME
    return peft_model


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hub")
    for revision, seed in SEEDS.items():
        tiny.save_checkpoint(create_snapshot(directory, REPOSITORY_NAME, revision), tiny.make_config("llama"), seed)
    deep_config = transformers.LlamaConfig(**tiny.GQA_OPTIONS | {"num_hidden_layers": 5})
    tiny.save_checkpoint(create_snapshot(directory, REPOSITORY_NAME, "deep"), deep_config, single_digits=True)
    snapshot = create_snapshot(directory, "owner/adapter", "v2")
    create_adapter(SEEDS["step512"]).save_pretrained(snapshot, save_embedding_layers=False)
    return directory


@pytest.fixture(autouse=True)
def offline_hub(cache_directory, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_checkpoint_loop_gives_frames_that_join_and_plot(backend, tmp_path):
    frames = []
    for revision in ["step512", "step1000", None]:
        model = interact.load_model(REPOSITORY_NAME, revision=revision, backend=backend, device="cpu")
        expected = tiny.make_hf_model(tiny.make_config("llama"), SEEDS[revision or "main"])(TOKEN_IDS).logits
        torch.testing.assert_close(model(TOKEN_IDS), expected, atol=1e-3, rtol=0)
        study = interact.Study(model, tiny.make_design(days=3, replicates=1), store=tmp_path, progress=False)
        frames.append(study.ablate("AB"))
    labels = [f"{REPOSITORY_NAME}@step512", f"{REPOSITORY_NAME}@step1000", REPOSITORY_NAME]
    joined = pd.concat(frames)
    assert joined.model.unique().tolist() == labels
    assert "step512" in plot.sweep(joined, "log_prob").to_json()
    tables = interact.Store(tmp_path).tables()
    assert tables.model.tolist() == labels and tables.revision.nunique() == tables.study.nunique() == 3


def test_adapter_loads_the_base_revision_that_its_config_names():
    model = interact.load_model("owner/adapter", revision="v2", device="cpu")
    with torch.no_grad():
        torch.testing.assert_close(
            model(TOKEN_IDS), create_adapter(SEEDS["step512"])(TOKEN_IDS).logits, atol=1e-3, rtol=0
        )


def test_command_line_reads_config_and_tokenizer_at_the_revision():
    arguments = ["--model", REPOSITORY_NAME, "--device", "cpu", "--domain", "hours", "--layers", "4"]
    with interact.Options.from_command_line([*arguments, "--revision", "deep"]) as options:
        assert options.chosen_layers() == [4] and options.model_label == f"{REPOSITORY_NAME}@deep"
        assert options.load().cfg.n_layers == 5
        with pytest.raises(ValueError, match="digit by digit"):
            options.design()
    assert interact.domain("hours", REPOSITORY_NAME, replicates=1).name == "hours"


def test_invalid_revision_raises(get_checkpoint):
    cases = [
        (REPOSITORY_NAME, "step9", "owner/model@step9.*the revision"),
        (REPOSITORY_NAME, "", "revision is empty"),
        (get_checkpoint("llama"), "main", "local directory"),
        (tiny.make_hf_model(tiny.make_config("llama")), "main", "not to a loaded model"),
    ]
    for name, revision, message in cases:
        with pytest.raises(ValueError, match=message):
            interact.load_model(name, revision=revision)
