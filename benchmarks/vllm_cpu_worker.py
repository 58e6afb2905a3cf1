"""Lets vLLM's offloading connector run on a CPU, where its own worker refuses to.

It stands in for the copy between the GPU and the shared buffer, and for nothing else. vLLM loads it
with `"spec_name": "CopyingSpec", "spec_module_path": "vllm_cpu_worker"`.
"""

import ctypes

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import REGION_SEGMENTS, SharedOffloadRegion
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class CopyingWorker(OffloadingWorker):
    """Copies at once, on the caller's thread. For one worker and one cache group."""

    def __init__(self, spec):
        self._per_chunk, self._chunk_bytes = spec.blocks_per_chunk, spec.kv_bytes_per_chunk
        self._region = SharedOffloadRegion(
            spec.config.engine_id,
            spec.num_chunks,
            0,
            spec.kv_bytes_per_chunk,
            spec.cpu_page_size_per_worker,
            num_segments=REGION_SEGMENTS,
        )
        self._finished = []

    def submit_store(self, job_id, device_ptrs, dst_spec):
        for page, slot, nbytes in self._pages(device_ptrs, dst_spec):
            ctypes.memmove(slot, page, nbytes)
        self._finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for page, slot, nbytes in self._pages(device_ptrs, src_spec):
            ctypes.memmove(page, slot, nbytes)
        self._finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass

    def make_compute_wait(self, job_ids):
        pass

    def shutdown(self):
        self._region.cleanup()

    def _pages(self, pointers, spec):
        (group,) = iter_pointer_groups(pointers, self._per_chunk)
        base, chunk_ids = self._region.base_tensor.data_ptr(), spec.chunk_ids.tolist()
        pages = zip(pointers.ptrs.tolist(), pointers.sizes.tolist(), strict=True)
        for number, (page, nbytes) in enumerate(pages):
            layer, block = divmod(number, group.group_size)
            chunk, place = divmod(group.skip + block, self._per_chunk)
            offset = (layer * self._per_chunk + place) * nbytes
            yield page, base + chunk_ids[chunk] * self._chunk_bytes + offset, nbytes


class CopyingSpec(TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        return CopyingWorker(self)
