"""Checkpoints share their frozen weights, can be at a URL, and export as safetensors."""

import pytest
import replicas
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from fitting import alone_after, start
from models import GPT, adamw, assert_same_weights, even, llama, llama_batch
from safetensors.torch import load_file

from monarch._training.checkpoint import export
from monarch.cli import main
from monarch.parallel import Strategy, parallelize

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_procs(four_procs):
    return four_procs.slice(ranks=slice(0, 2))


@pytest.fixture(params=["", "local://"], ids=["folder", "url"])
def prefix(request):
    """With fsspec's name for this machine's files, the code for buckets needs no server."""
    return request.param


def mostly_frozen():
    model = GPT(width=64).requires_grad_(False)
    model.norm.requires_grad_(True)
    return model


def size_of(folder):
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


def names_in(folder):
    return sorted(each.name[:13] for each in folder.glob("[!.]*"))


def test_frozen_weights_are_written_once(two_procs, four_procs, tmp_path, prefix):
    run = tmp_path / "run"
    options = {"build": mostly_frozen, "checkpoint_dir": f"{prefix}{run}", "keep": 2}
    with start(two_procs, 2, strategy=Strategy(shard=2), checkpoint_every=2, **options) as trainer:
        trainer.fit(2, progress=False).get()
        [frozen] = run.glob("frozen-*")
        written = {each: each.stat().st_mtime_ns for each in frozen.rglob("*.distcp")}
        trainer.fit(6, progress=False).get()
        trainer.save(f"{prefix}{tmp_path}/saved").get()
    assert written == {each: each.stat().st_mtime_ns for each in frozen.rglob("*.distcp")}
    assert names_in(run) == [frozen.name[:13], "step-00000004", "step-00000006"]
    assert size_of(run / "step-00000006") < size_of(frozen) / 8 < size_of(tmp_path / "saved") / 8
    with start(four_procs, 4, strategy=Strategy(tensor=2, pipeline=2), **options) as trainer:
        trainer.fit(8, progress=False).get()
        assert_same_weights(trainer, alone_after(8, build=mostly_frozen)[0])
        weights = {name: each * 2 for name, each in trainer.state_dict().get().items()}
        trainer.load_state_dict(weights).get()
        for steps in 9, 10:
            trainer.fit(steps, progress=False).get()
        weights = trainer.state_dict().get()
    assert len([*run.glob("frozen-*")]) == 1 and not frozen.exists()
    with start(two_procs, 2, build=mostly_frozen) as trainer:
        assert trainer.load(f"{prefix}{run}/step-00000010").get() == 10
        torch.testing.assert_close(trainer.state_dict().get(), weights, rtol=0, atol=0)
        run.rename(tmp_path / "elsewhere")
        assert trainer.load(f"{prefix}{tmp_path}/saved").get() == 6


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_of_replicas_shares_them_too_and_torch_reads_them(tmp_path, prefix):
    def trainer(total):
        def train(replica):
            state = replicas.with_optimizer(replicas.build())
            state["model"][0].requires_grad_(False)
            for step in replica.steps(total, replicas.BATCH, **state):
                for part in step.parts:
                    (replicas.loss_of(state["model"], part.samples) * part.weight).backward()
                if step.commit():
                    replicas.update(**state)
                state["optimizer"].zero_grad()
            return state["model"].state_dict()

        return train

    for total in 3, 6:
        result = replicas.run(trainer(total), 2, checkpoint_dir=f"{prefix}{tmp_path}")
    model = replicas.build()
    model[0].requires_grad_(False)
    replicas.assert_all_equal(result.values, replicas.alone(6, model))
    assert len([*tmp_path.glob("frozen-*")]) == 1
    [index] = (tmp_path / "step-00000006").rglob(".metadata")
    loaded = {"model": replicas.build(seed=1).state_dict()}
    dcp.load(loaded, checkpoint_id=index.parent)
    replicas.assert_all_equal([loaded["model"], result.values[0]])


def test_a_url_keeps_the_users_files_and_passes_over_damage(two_procs, tmp_path, capfd):
    url = f"local://{tmp_path}"
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    with start(two_procs, 2, checkpoint_dir=url, checkpoint_every=2) as trainer:
        trainer.fit(4, progress=False).get()
        for taken, words in ("notes", "is no checkpoint"), ("step-00000002", "a run may need"):
            with pytest.raises(ValueError, match=words):
                trainer.save(f"{url}/{taken}").get()
        for _ in range(2):
            trainer.save(f"{url}/saved").get()
    assert len([*tmp_path.glob("saved/data-*")]) == 1
    next(tmp_path.glob("step-00000004/*/*.distcp")).write_bytes(b"torn")
    with start(two_procs, 2, checkpoint_dir=url) as trainer:
        assert [each.step for each in trainer.fit(5, progress=False).get()] == [3, 4, 5]
        assert_same_weights(trainer, alone_after(5)[0])
    assert (tmp_path / "notes/a.txt").read_text() == "mine"


def test_export_gives_a_folder_that_transformers_loads(two_procs, tmp_path, prefix, monkeypatch):
    from transformers import AutoModelForCausalLM

    def run(*arguments):
        return CliRunner().invoke(main, ["export", *map(str, arguments)])

    batch, folder = llama_batch(6, 8, torch.Generator().manual_seed(0)), f"{prefix}{tmp_path}/run"
    with parallelize(
        lambda: llama(tie_word_embeddings=True), two_procs, sample=batch, optimizer=adamw,
        strategy=Strategy(tensor=2), cluster=even(2), checkpoint_dir=folder,
    ) as trainer:  # fmt: skip
        trainer.step(*batch)
        weights = trainer.state_dict().get()
    monkeypatch.setattr(export, "_FILE_BYTES_MAX", 40_000)
    assert "Wrote step 1" in run(folder, tmp_path / "model").output
    assert len([*tmp_path.glob("model/*.safetensors")]) > 2
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(dict(loaded.state_dict()), dict(weights), rtol=0, atol=0)
    assert run(f"{folder}/step-00000001", tmp_path / "one.safetensors").exit_code == 0
    del weights["lm_head.weight"]
    torch.testing.assert_close(load_file(tmp_path / "one.safetensors"), dict(weights))
    for source, output, words in [
        (folder, "model", "exists, so it is left"),
        (tmp_path / "model", "new", "is no checkpoint"),
        (tmp_path / "absent", "new", "does not exist"),
    ]:
        result = run(source, tmp_path / output)
        assert result.exit_code == 1 and words in result.output
