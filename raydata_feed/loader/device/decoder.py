"""Decodes JPEGs on a device, by nvImageCodec. Importing this needs the `cuda12` or `cuda13` extra."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg
import torch
from nvidia import nvimgcodec
from torch.utils.dlpack import from_dlpack

from raydata_feed.errors import FeedError
from raydata_feed.loader.device.streams import Stream
from raydata_feed.stages.images.jpeg import decode_cut

_NO_GPU = -99999  # nvImageCodec's number for the CPU
_SAME_STREAM = -1  # DLPack's number for a reader that need not be made to wait
MOST_THREADS = 4  # the JPEG engines need one, and the back end of a GPU without them gains little from more


class Decoder:
    """One back end decodes all files, since each gives slightly other pixels: the GPU's JPEG engines, if it has any."""

    def __init__(self, stream: Stream):
        """The stream must be current, here and in `decode`."""
        self._stream = stream
        self._params = nvimgcodec.DecodeParams(apply_exif_orientation=False, color_spec=nvimgcodec.ColorSpec.SRGB)
        self._in_use: tuple[Any, object] = None, None  # a mark, and what the library may read until then
        kinds, on_gpu = nvimgcodec.BackendKind, stream.device.type == "cuda"
        trial = simplejpeg.encode_jpeg(np.zeros((256, 256, 3), np.uint8), colorsubsampling="420")
        threads = min(MOST_THREADS, max(1, (os.cpu_count() or 1) // 2))
        failure = None
        for kind in (kinds.HW_GPU_ONLY, kinds.HYBRID_CPU_GPU) if on_gpu else (kinds.CPU_ONLY,):
            backends = [nvimgcodec.Backend(kind, load_hint=1.0)]
            try:
                self._decoder = nvimgcodec.Decoder(stream.device.index if on_gpu else _NO_GPU, threads, backends)
                codes, [image] = self._start([trial])
            except RuntimeError as error:
                failure = error
                continue
            if image is not None:
                self._in_use = stream.mark(), (trial, codes, image)
                return
        raise FeedError(
            f"nvImageCodec cannot decode a JPEG on {stream.device}. Install the extra that fits torch's CUDA "
            f"{torch.version.cuda}, cuda12 or cuda13, or leave device= out of decode_image"
        ) from failure

    def decode(self, files: Sequence[memoryview], spare: int) -> torch.Tensor:
        """The RGB bytes of all the files, one after the other, and then `spare` zeros."""
        device, (codes, images) = self._stream.device, self._start(files)
        tensors = [
            torch.from_numpy(decode_cut(file)).to(device)
            if image is None
            else from_dlpack(image.to_dlpack(_SAME_STREAM))
            for file, image in zip(files, images, strict=True)
        ]
        joined = torch.cat([*map(torch.flatten, tensors), torch.zeros(spare, dtype=torch.uint8, device=device)])
        self._stream.wait(self._in_use[0])
        self._in_use = self._stream.mark(), (files, codes, images)
        return joined

    def _start(self, files: Sequence[bytes | memoryview]) -> tuple[list[Any], list[Any]]:
        """What the library reads, and its images: None for a file that the back end refuses."""
        codes = [nvimgcodec.CodeStream(np.frombuffer(file, np.uint8)) for file in files]
        return codes, self._decoder.decode(codes, params=self._params, cuda_stream=self._stream.handle)
