"""Live updates, carried out by SGLang's own updaters on a model of one layer."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from sglang.srt.managers import io_struct as requests
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_executor.weight_checker import WeightChecker
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

from kvflash.adapters.sglang import updates
from tests.engines.sglang import pools
from tests.engines.sglang.scheduler import PATIENCE_S

SHARED = {"shared": True}
TRAINED = [("weight", torch.ones(2, 2))]


class Model(torch.nn.Linear):
    def load_weights(self, weights):
        self.load_state_dict(dict(weights), strict=False)


class Trainer:
    """Has the parts of a scheduler that the updaters call. Make it just after the rank."""

    def __init__(self, rank, folder):
        self.rank, self._folder, self._versions = rank, folder, iter("123")
        self.model = model = Model(2, 2).requires_grad_(False)
        config = SimpleNamespace(
            model_path="", dtype=torch.float32, revision=None, hf_config=None, quantization=None
        )
        self.runner = runner = SimpleNamespace(model=model, device="cpu")
        runner.weight_updater = WeightUpdater(
            tp_rank=0,
            device="cpu",
            gpu_id=0,
            model_config=config,
            custom_weight_loaders={},
            get_model=lambda: model,
            update_model_fields=lambda *_, **__: None,
            recapture_cuda_graph=None,
            get_model_runner=lambda: runner,
        )
        self.manager = weight_updater.SchedulerWeightUpdaterManager(
            tp_worker=SimpleNamespace(
                model_runner=runner,
                weight_update_runners=lambda: [("target", runner)],
                deserialize_own_rank=lambda _: TRAINED,
            ),
            draft_worker=None,
            memory_saver_adapter=TorchMemorySaverAdapter.create(False),
            flush_cache=self.flush,
            is_fully_idle=lambda **_: True,
            scheduler=SimpleNamespace(
                wait_for_launched_forward=lambda: None,
                record_weight_version_change=lambda new_version: None,
                pause_state=SimpleNamespace(paused=False),
            ),
        )

    def flush(self, **_):
        self.rank.wake_reader()
        self.rank.controller.reset()
        return True

    def from_disk(self):
        safetensors.torch.save_file(dict(TRAINED), self._folder / "model.safetensors")
        request = requests.UpdateWeightFromDiskReqInput(
            model_path=str(self._folder), load_format="auto", flush_cache=False
        )
        assert self.manager.update_weights_from_disk(request).success
        assert self.model.weight.eq(1).all()

    def from_tensor(self):
        request = requests.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=[b""], flush_cache=False
        )
        with self._session():
            assert self.manager.update_weights_from_tensor(request).success
        assert self.model.weight.eq(1).all()

    def from_distributed(self):
        assert self.runner.weight_updater.load_weights_from_distributed(TRAINED)[0]

    def from_ipc_that_fails(self):
        request = requests.UpdateWeightsFromIPCReqInput(zmq_handles={})
        assert not self.manager.update_weights_from_ipc(request).success

    def by_rdma(self):
        with self._session():
            self.model.load_weights(TRAINED)

    def by_rdma_with_only_a_version(self):
        self.model.load_weights(TRAINED)
        get_context().override("scheduler.weight_version", weight_version=next(self._versions))

    def by_the_checker(self):
        WeightChecker(get_model=lambda: self.model).handle(action="reset_tensors", role="target")

    def sleep_and_wake(self):
        self.manager.release_memory_occupation(
            requests.ReleaseMemoryOccupationReqInput(tags=["weights"])
        )
        self.manager.resume_memory_occupation(requests.ResumeMemoryOccupationReqInput())

    @contextlib.contextmanager
    def _session(self):
        assert self.manager.begin_weight_update(requests.BeginWeightUpdateReqInput()).success
        yield
        assert self.manager.end_weight_update(requests.EndWeightUpdateReqInput()).success


@pytest.fixture
def train(start, tmp_path, monkeypatch):
    """Starts a rank, and has it write a prompt."""
    # The model has no quantized layer, and the search for one imports most of SGLang's server.
    monkeypatch.setattr("sglang.srt.model_loader.loader._modules_with_quant_method", lambda _: ())

    def train(*flags, **keywords):
        rank = start(*flags, **keywords)
        rank.write(rank.prompt(3))
        group = SimpleNamespace(world_size=get_parallel().tp_size, cpu_group=None)
        get_parallel().override_permanently(tp_group=group)
        return Trainer(rank, tmp_path)

    return train


@pytest.mark.parametrize(
    "update",
    [
        Trainer.from_disk,
        Trainer.from_tensor,
        Trainer.from_distributed,
        Trainer.from_ipc_that_fails,
        Trainer.by_rdma,
        Trainer.by_rdma_with_only_a_version,
        Trainer.by_the_checker,
    ],
)
def test_updated_server_neither_reads_nor_writes_the_checkpoints_pages(start, train, update):
    trainer = train(options={"namespace": "v1"})
    rank, old, new = trainer.rank, trainer.rank.prompt(3), trainer.rank.prompt(3, number=1)
    for step in range(2):
        update(trainer)
        assert rank.read(old) == rank.read(new) == 0
        assert rank.write(new) == 0  # Without a flush, this may be KV of the old weights.
        trainer.flush()
        rank.seed = f"step {step}"
        assert rank.read(old) == rank.read(new) == 0
        assert rank.write(new) == rank.read(new) == 3
        trainer.flush()
        assert rank.read(new) == 3
    rank.stop()
    again = start(options={"namespace": "v1"})
    assert (again.read(old), again.read(new)) == (3, 0)


def test_replicas_that_get_updates_of_the_same_name_share_no_page(train):
    for seed in ("one", "other"):
        trainer = train(options=SHARED)
        trainer.by_rdma_with_only_a_version()
        trainer.flush()
        trainer.rank.seed = seed
        assert trainer.rank.read(trainer.rank.prompt(3)) == 0
        assert trainer.rank.write(trainer.rank.prompt(3)) == 3


def test_old_kv_that_is_on_its_way_during_an_update_is_not_stored(train, monkeypatch):
    trainer = train()
    rank, held, updated = trainer.rank, threading.Event(), threading.Event()
    write = rank.controller.page_set_func

    def late_write(*arguments):
        held.set()
        updated.wait()
        return write(*arguments)

    monkeypatch.setattr(rank.controller, "page_set_func", late_write)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rank.write, rank.prompt(3, number=1))
        try:
            assert held.wait(PATIENCE_S)
            trainer.from_tensor()
        finally:
            updated.set()
    assert len(rank.storage._backend.store) == 3


def test_mla_rank_that_another_wrote_for_writes_for_itself_after_an_update(train):
    trainer = train("--tp-size", "2", options=SHARED, model=pools.mla, rank=1)
    assert trainer.rank.read(prompt := trainer.rank.prompt(3)) == 0
    trainer.from_distributed()
    trainer.flush()
    assert trainer.rank.write(prompt) == trainer.rank.read(prompt) == 3


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", 3),
        ("--enable-memory-saver --enable-weights-cpu-backup", 3),
        ("--enable-memory-saver", 0),
    ],
)
def test_sleep_and_flush_keep_the_hits_if_the_weights_are_kept(train, flags, kept):
    trainer = train(*flags.split())
    trainer.sleep_and_wake()
    trainer.flush()
    get_context().override("update_server_args", max_running_requests_cap=1)
    assert trainer.rank.read(trainer.rank.prompt(3)) == kept


def attach(rank):
    config = rank.controller.storage_config.extra_config
    rank.stop()
    rank.controller.attach_storage_backend("dynamic", 256, "Qwen/Qwen3-8B", config)


def test_back_end_that_is_attached_again_remembers_an_update(train):
    trainer = train()
    attach(rank := trainer.rank)
    assert rank.read(rank.prompt(3)) == 3
    trainer.from_tensor()
    attach(rank)
    assert rank.read(rank.prompt(3)) == 0


def test_back_end_that_is_first_attached_to_a_running_server_shares_nothing(start, path, caplog):
    first = start()
    first.write(first.prompt(3))
    config = first.controller.storage_config.extra_config
    first.stop()
    late = start("--hicache-storage-backend", "file", options={"file_storage_path": f"{path}.2"})
    late.stop()
    late.controller.attach_storage_backend("dynamic", 256, "Qwen/Qwen3-8B", config)
    assert late.read(late.prompt(3)) == 0
    assert "before kvflash was attached" in caplog.text


@pytest.mark.parametrize(
    ("owner", "name"),
    [(WeightUpdater, "begin_weight_update"), (weight_updater, "_export_static_state")],
)
def test_release_in_which_updates_could_go_unseen_stops_start_up(start, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    anew = functools.cache(updates.watch.__wrapped__)
    monkeypatch.setattr("kvflash.adapters.sglang.storage.watch", anew)
    with pytest.raises(RuntimeError, match=rf"{name}.*tested release: 1\.0\.1"):
        start()
