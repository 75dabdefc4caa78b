"""A model that ONNX Runtime executes compares with the PyTorch model that it was exported from."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from support import evidence, only_finding
from torch import nn

import bisect_repro
from bisect_repro.adapters.onnx import private

INPUTS = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def build(epsilon=1e-5):
    torch.manual_seed(0)
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    features[1].running_mean.fill_(0.5)
    features[1].running_var.fill_(3)
    return nn.Sequential(features, nn.Linear(144, 32), nn.LayerNorm(32, epsilon), nn.GELU(), nn.Linear(32, 5)).eval()


def export(path="model.onnx", **changes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the newer exporter needs a further package
        torch.onnx.export(build(**changes), (INPUTS,), path, input_names=["pixels"], dynamo=False)
    return path


def original():
    with torch.no_grad():
        build()(INPUTS)


def exported(model, inputs=INPUTS):
    return onnxruntime.InferenceSession(model).run(None, {"pixels": inputs.numpy()})[0]


@pytest.mark.parametrize("inside", [False, True])
def test_a_faithful_export_agrees_though_a_norm_was_merged_away(record, inside):
    report = bisect_repro.compare(record(original), record(exported, export(), inside=inside), tolerant=True)
    assert report.verdict == "equivalent", report
    pairs = {each["a"]: each["b"] for each in report.to_dict()["tolerance"]["pairs"]}
    assert (pairs.get("0.1"), pairs.get("2")) == (("0.0", "2") if inside else (None, None))


def test_a_wrong_export_differs_at_its_output_and_inside_at_its_layer(record):
    path, plain = export(epsilon=1e-2), record(original)
    assert bisect_repro.compare(plain, record(exported, path), tolerant=True).findings[0].module == ""
    assert bisect_repro.compare(plain, record(exported, path, inside=True), tolerant=True).findings[0].module == "2"


def test_a_quantised_export_is_named_and_its_layers_are_ranked(record):
    quantize_dynamic(export(), "small.onnx", op_types_to_quantize=["MatMul"])
    report = bisect_repro.compare(record(original), record(exported, "small.onnx", inside=True), tolerant=True)
    assert "MatMulInteger" in evidence(only_finding(report, "precision"))
    assert {layer["layer"] for layer in report.to_dict()["tolerance"]["layers"]} <= {"1", "4"}
    assert report.to_dict()["tolerance"]["layers"]


def test_recording_changes_no_bit_and_two_runs_compare_exactly(record):
    path, results = export(), []
    captures = [record(lambda: results.append(exported(path)), inside=True) for _ in range(2)]
    assert np.array_equal(results[0], exported(path))
    assert bisect_repro.compare(*captures).verdict == "identical"
    only_finding(bisect_repro.compare(record(exported, path), record(exported, path, INPUTS.flip(0))), "data")


def test_each_way_to_call_a_session_is_a_step(record):
    def call_in_each_way():
        session = onnxruntime.InferenceSession(export())
        name = session.get_outputs()[0].name
        session.run(input_feed={"pixels": INPUTS.numpy()}, output_names=[name])
        session.run_with_ort_values([name], {"pixels": onnxruntime.OrtValue.ortvalue_from_numpy(INPUTS.numpy())})
        binding = session.io_binding()
        binding.bind_cpu_input("pixels", INPUTS.numpy())
        binding.bind_output(name)
        session.run_with_iobinding(binding)

    captures = record(call_in_each_way, level="layers"), record(call_in_each_way, level="layers")
    compared = bisect_repro.compare(*captures).to_dict()["compared"]
    assert (compared["steps"], compared["layers"]) == (3, 3)


def test_a_session_still_says_which_model_it_has():
    with open(export(), "rb") as file:
        contents = file.read()
    assert private.model_of(onnxruntime.InferenceSession("model.onnx")) == "model.onnx"
    assert private.model_of(onnxruntime.InferenceSession(contents)) == contents
