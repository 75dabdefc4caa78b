"""Causes that lie inside one op: its back end, its settings, or its memory."""

import numpy as np
import torch
from support import evidence, fit, mlp, only_finding, sources
from torch import nn

from bisect_repro.trace.events import Kind, Note
from bisect_repro.trace.reader import Reader

LEVELS = ["ops", "layers", "steps"]


class TestKernels:
    def test_memory_layout(self, contrast):
        def train(faulty):
            torch.manual_seed(0)
            images = torch.randn(4, 8, 33, 33)
            images = images.contiguous(memory_format=torch.channels_last) if faulty else images
            nn.GroupNorm(2, 8)(images)

        assert only_finding(contrast(train), "kernel-choice", 0).subject == "layout"

    def test_attention_back_end(self, contrast):
        from torch.nn.attention import SDPBackend, sdpa_kernel

        def train(faulty):
            torch.manual_seed(0)
            with sdpa_kernel(SDPBackend.MATH if faulty else SDPBackend.FLASH_ATTENTION):
                nn.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True)(torch.randn(2, 40, 32))

        finding = only_finding(contrast(train), "kernel-choice", 0)
        assert ("attention" in finding.op, finding.module) == (True, "self_attn")

    def test_a_thread_count_that_cannot_matter_is_only_context(self, contrast):
        def train(faulty):
            torch.set_num_threads(1 + faulty)
            fit(prepare=lambda step, inputs: inputs + torch.tensor(float(faulty and step == 2)))

        threads = torch.get_num_threads()
        try:
            report = contrast(train)
        finally:
            torch.set_num_threads(threads)
        only_finding(report, "data", 2)
        assert {"name": "threads", "a": 1, "b": 2, "relevant": False} in report.to_dict()["context"]

    def test_double_precision(self, contrast):
        def train(faulty):
            dtype = torch.float64 if faulty else torch.float32
            fit(build=lambda: mlp().to(dtype), prepare=lambda step, inputs: inputs.to(dtype))

        only_finding(contrast(train), "precision", 0)


class TestMemory:
    def test_half_filled_buffer(self, contrast):
        def train(faulty):
            def pad(step, inputs):
                padded = torch.empty(12, 8)
                # The allocator's leftovers cannot be arranged, so plant them where the first look does not reach.
                np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 96).from_address(padded.data_ptr()))[16:80] = (
                    faulty
                )
                padded[:2], padded[10:] = inputs[:2], inputs[10:]
                return padded

            fit(prepare=pad)

        finding = only_finding(contrast(train), "uninitialized", 0)
        assert finding.origin[0].source == "padded = torch.empty(12, 8)"
        assert "only partly" in evidence(finding)

    def test_a_tensor_that_has_grown_is_blamed_where_it_grew(self, contrast):
        def train(faulty):
            def grow(step, inputs):
                grown = inputs[:6].clone()
                grown.resize_(12, 8)
                np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 96).from_address(grown.data_ptr()))[48:] = faulty
                return grown

            fit(prepare=grow)

        finding = only_finding(contrast(train), "uninitialized", 0)
        assert finding.origin[0].source == "grown.resize_(12, 8)"
        assert "only partly" in evidence(finding) and "Fill the new elements" in finding.fix[0]

    def test_a_tensor_that_has_grown_is_written_once_its_new_part_is(self, record):
        def grow():
            grown = torch.ones(6, 8).resize_(12, 8)
            grown[6:] = 0
            nn.Linear(8, 2)(grown)

        with Reader(record(grow)) as run:
            [product] = [event for event in run.events(0, Kind.OP) if event.site.op == "aten.addmm"]
        assert Note.UNWRITTEN not in [operand.slot.note for operand in product.operands]

    def test_fresh_memory_filled_through_numpy_is_data(self, contrast):
        def train(faulty):
            def fill(step, inputs):
                filled = torch.empty(12, 8)
                filled.numpy()[:] = faulty
                return filled

            fit(prepare=fill)

        only_finding(contrast(train), "data", 0)

    def test_a_difference_written_into_part_of_a_buffer_is_followed(self, contrast):
        def train(faulty):
            def assemble(step, inputs):
                whole = torch.zeros(3, 12, 8000)
                whole[0] = torch.tensor(float(faulty))
                whole[1] = 1
                return inputs + whole.sum(0)[:, :8]

            fit(1, prepare=assemble)

        assert "torch.tensor(float(faulty))" in sources(only_finding(contrast(train), "data", 0))

    def test_write_through_a_numpy_view_names_the_line(self, contrast):
        def train(faulty):
            def scribble(step, model):
                if faulty and step == 2:
                    model[3].weight.detach().numpy()[0, 0] += 1

            fit(before=scribble)

        finding = only_finding(contrast(train), "corruption", 2)
        assert "3.weight" in finding.summary
        assert ".numpy()[0, 0] += 1" in finding.origin[0].source
