"""The Julia package and the Java writer, on real Julia and a real JDK."""

import json
import subprocess
from pathlib import Path

import pytest
from support import FIXTURES, run, script, toolchain

import bisect_repro
from bisect_repro.options import Options
from bisect_repro.stream.importing import import_stream


def imported(name):
    status = import_stream(Path(f"{name}.jsonl"), Path(f"{name}.h5").absolute(), Options()).status
    return status, bisect_repro.load(f"{name}.h5")


def first_frames(name):
    lines = map(json.loads, Path(f"{name}.jsonl").read_text(encoding="utf-8").splitlines())
    return {line["name"]: line["stack"][0] for line in lines if line["type"] == "record"}


@pytest.mark.parametrize(("language", "holds"), [("julia", "Project.toml"), ("java", "")])
def test_the_client_command_prints_a_path(language, holds):
    assert Path(run("client", language).stdout.strip(), holds).is_file()


JULIA = r"""
    using BisectRepro, Random
    struct Dense; weight; bias; activation; end
    refused(call) = try call(); false catch error; error isa ArgumentError end

    Random.seed!(1); expected = rand(); Random.seed!(1)
    matrix = Float32[1 2 3; 4 5 6]
    BisectRepro.start("reversed.jsonl") do run
        record!(run, "matrix", matrix)
        record!(run, "odd \"é\"\n", (view = view(matrix, :, 2), bits = trues(2), mixed = Any[1, 2.5], z = 1.0im))
        gradients!(run, Dict(:encoder => [Dense(matrix, nothing, tanh)]))
        loop = Any[]; push!(loop, loop)
        @assert all(refused(() -> record!(run, "x", bad)) for bad in (loop, "text", [1, missing], Set([1])))
        @assert refused(() -> record!(run, "x", 1; inputs = [1]))
    end
    @assert rand() == expected
    @assert refused(() -> BisectRepro.start("reversed.jsonl"))
    @assert record!(BisectRepro.start(), "idle", 3) == 3

    run = BisectRepro.start("kept.jsonl"; reverse_dims = false)
    record!(run, "matrix", matrix; inputs = (limit = Inf, mode = :train))
    exit(3)
"""


def test_julia_values():
    done = subprocess.run(toolchain(script(JULIA, "values.jl")), capture_output=True, text=True)
    assert done.returncode == 3, done.stderr

    status, trace = imported("reversed")
    with trace:
        assert (status, trace.recorded(0, "matrix").tolist()) == ("complete", [[1, 4], [2, 5], [3, 6]])
        odd = [trace.recorded(0, f'odd "é"\n.{part}').tolist() for part in ("view", "bits", "mixed", "z")]
        assert odd == [[2, 5], [True, True], [1, 2.5], 1j]
        assert list(trace.parameter_gradients(0)) == ["encoder.1.weight"]
    frame = first_frames("reversed")["matrix"]
    assert (frame["file"], frame["line"], frame["source"]) == ("values.jl", 9, 'record!(run, "matrix", matrix)')

    status, trace = imported("kept")
    with trace:
        assert (status, trace.recorded(0, "matrix").tolist()) == ("cut short", [[1, 2, 3], [4, 5, 6]])


def test_check_proves_that_julia_needs_a_seed():
    program = FIXTURES / "julia" / "unseeded_dropout.jl"
    command = toolchain(program)
    done = run("check", "--json", "--max-steps", 3, "--", *command[command.index("julia") :])  # found with no set-up
    report = json.loads(done.stdout)
    [finding] = report["findings"]
    assert (finding["cause"], finding["confidence"], finding["module"]) == ("rng", "proven", "dropout")
    assert finding["stack"][0]["source"].endswith("# fault")
    check = report["check"]
    assert (check["paste"], check["verified"], check["steps"]) == (["import Random", "Random.seed!(0)"], True, 3)


JAVA = r"""
    import bisectrepro.BisectRepro;
    import java.util.*;

    public class Values {
        public static void main(String[] arguments) {
            try (BisectRepro run = BisectRepro.start("a.jsonl")) {
                Random random = run.generator("random", new Random(1));
                run.record("matrix", new float[][] {{1, 2, 3}, {4, 5, 6}});
                run.record("columns", BisectRepro.tensor(new int[] {1, 4, 2, 5, 3, 6}, 2, 3).columnMajor());
                long[][] ragged = {{1}, {2, 3}};
                run.record("odd \"é\"\n", Map.of("ragged", ragged, "flag", true, "none", new byte[0]));
                run.record("large", new double[20_000], Map.of("limit", Float.NaN, "mode", Thread.State.NEW));
                run.layerGradient("dense", "Dense", 0.5f);
                run.config("rate", 0.1f);
                Runnable text = () -> run.record("x", "text"), misshapen = () -> BisectRepro.tensor(new int[3], 2);
                for (Runnable bad : List.of(text, misshapen)) {
                    try {
                        bad.run();
                        System.exit(1);
                    } catch (IllegalArgumentException expected) {
                        System.out.println(expected.getMessage());
                    }
                }
                run.step();
                if (random.nextLong() != new Random(1).nextLong()) System.exit(1);
            }
        }
    }
"""


def test_java_values():
    subprocess.run(toolchain(script(JAVA, "Values.java")), check=True)
    status, trace = imported("a")
    with trace:
        assert status == "complete"
        assert trace.recorded(0, "matrix").tolist() == trace.recorded(0, "columns").tolist() == [[1, 2, 3], [4, 5, 6]]
        odd = [trace.recorded(0, f'odd "é"\n.{part}').tolist() for part in ("ragged.1", "flag", "none")]
        assert odd == [[2, 3], True, []]
        assert (trace.recorded(0, "large").shape, trace.activation_gradient(0, "dense")) == ((20_000,), 0.5)
    frame = first_frames("a")["matrix"]
    assert (frame["file"], frame["line"], frame["source"][:19]) == ("Values.java", 9, 'run.record("matrix"')
