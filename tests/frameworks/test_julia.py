"""Unmodified Julia programs, on real Julia. Flux, Lux, Zygote and Optimisers are mocks: see programs/julia/mocks.jl."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, capture, compare_json, require, run, script
from xxhash import xxh64_intdigest

import bisect_repro
from bisect_repro.launch.clients import CLIENTS

PROGRAMS = ROOT / "tests" / "programs" / "julia"
FLUX, LUX = PROGRAMS / "flux_style.jl", PROGRAMS / "lux_style.jl"
JULIA = ["julia", "--startup-file=no", "--compile=min"]  # compiling takes nearly all the time of so short a program


@pytest.fixture(autouse=True)
def needs_julia():
    require("julia")


def own_depot():
    """A depot in front of the usual one, in which the hooks are precompiled already."""
    return {"JULIA_DEPOT_PATH": f"{Path('depot').absolute()}:{Path.home() / '.julia'}:"}


def only_finding(*arguments):
    done = run("check", "--json", *arguments)
    [finding] = json.loads(done.stdout)["findings"]
    return finding


def test_a_training_is_recorded_and_left_alone():
    alone = subprocess.run([*JULIA, FLUX], capture_output=True, text=True, check=True)
    assert capture("a.h5", *JULIA, FLUX).stdout == alone.stdout
    with bisect_repro.load("a.h5") as trace:
        assert trace.layers(1) == ["inner.1", "inner.2", "inner.3.cell", "inner.3", "inner", ""]
        assert trace.activation(1, "").shape == (8, 4)
        assert list(trace.parameter_gradients(1)) == ["scale", "inner.1.weight", "inner.3.cell.weight"]
        assert trace.environment["Julia threads"] == 1

    capture("b.h5", *JULIA, FLUX, "--evaluate-last")  # the state that it leaves is no result
    assert compare_json("a.h5", "b.h5")[0] == 0

    capture("faster.h5", *JULIA, FLUX, "--faster")
    [finding] = compare_json("a.h5", "faster.h5")[1]["findings"]
    assert finding["cause"] == "config" and "eta" in finding["summary"]


def test_the_digest_is_xxh64():
    source = CLIENTS["julia"].path / "hooks" / "src" / "digest.jl"
    code = f'include("{source}"); foreach(size -> println(digest(UInt8.(1:size))), 0:100)'
    printed = subprocess.run([*JULIA, "-e", code], capture_output=True, text=True, check=True).stdout
    assert list(map(int, printed.split())) == [xxh64_intdigest(bytes(range(1, size + 1))) for size in range(101)]


def test_a_generator_inside_a_layer_is_found_where_it_is_made():
    finding = only_finding("--", *JULIA, FLUX, "--unseeded")
    assert (finding["cause"], finding["confidence"]) == ("rng", "proven")
    assert finding["origin"][0]["source"].endswith("# no seed")


@pytest.mark.parametrize(("program", "fix"), [(FLUX, "Flux.reset!"), (LUX, "Lux.update_state")], ids=["Flux", "Lux"])
def test_state_that_an_evaluation_leaves_is_found_at_its_call(program, fix):
    finding = only_finding("--against", f"{' '.join(JULIA)} {program} --evaluate", "--", *JULIA, program)
    assert (finding["cause"], finding["confidence"]) == ("state-reuse", "proven")
    assert finding["origin"][0]["source"].endswith("# leaves state")
    assert fix in " ".join(finding["fix"])


def test_a_script_with_no_framework_is_compared_by_what_it_prints():
    finding = only_finding("--", *JULIA, "-e", 'println("total ", sum(rand(3)))')
    assert (finding["cause"], finding["confidence"]) == ("rng", "proven")
    assert finding["fix"] == ["Random.seed!(0)"]


SURROUNDINGS = """
    println((ARGS, PROGRAM_FILE, Base.load_path()[1:2], DEPOT_PATH, Base.active_project(), names(Main), FROM_STARTUP))
    println(stderr, map(nameof, Base.loaded_modules_array()))
    exit(3)
"""


def test_a_script_keeps_its_surroundings_and_its_status():
    Path("depot/config").mkdir(parents=True)
    Path("depot/config/startup.jl").write_text("FROM_STARTUP = 1")
    variables = own_depot()
    script(SURROUNDINGS, "look.jl")
    command = [shutil.which("julia"), "--compile=min", "--project=.", "look.jl", "-p"]  # by its path, and not on PATH

    alone = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    recorded = run("capture", "-o", "a.h5", "--", *command, env=variables)
    assert (recorded.returncode, recorded.stdout) == (3, alone.stdout) and "look.jl" in alone.stdout
    assert "BisectReproHooks" in recorded.stderr


def test_a_run_that_precompiles_a_package_agrees_with_one_that_need_not():
    Path("src").mkdir()
    Path("src/Fresh.jl").write_text("module Fresh end")
    Path("Project.toml").write_text('name = "Fresh"\nuuid = "11111111-2222-3333-4444-555555555555"')
    Path("Manifest.toml").write_text('manifest_format = "2.0"')
    command = [*JULIA, "--project=.", "-e", "using Fresh; println(1)"]
    assert "Precompiling" in capture("a.h5", *command, env=own_depot()).stderr
    capture("b.h5", *command, env=own_depot())
    code, report = compare_json("a.h5", "b.h5")
    assert code == 0 and "Precompiling" not in json.dumps(report)


def test_a_command_with_workers_runs_unrecorded():
    done = run("capture", "-o", "a.h5", "--", *JULIA, "-p", "1", "--version")
    assert "julia version" in done.stdout and "not recorded with -p" in done.stderr


AWKWARD = f"""
    include("{PROGRAMS / "mocks.jl"}")
    dense = Flux.Dense(ones(1, 1), identity)
    println(fetch(@async dense(ones(1, 1))), dense(ones(1, 1)))
    if "--break" in ARGS
        Optimisers.trainable(::Flux.Dense) = error("no look inside")
    end
    println(dense(ones(1, 1)))
"""


def test_a_fault_in_the_hooks_ends_only_the_recording():
    done = run("capture", "-o", "a.h5", "--", *JULIA, script(AWKWARD, "awkward.jl"), "--break")
    assert done.stdout == "[1.0;;][1.0;;]\n[1.0;;]\n"
    assert "recording stopped at step 0 (no look inside)" in done.stderr
    shown = " ".join(run("show", "a.h5").stdout.split())
    assert "cut short" in shown and "tasks other than the main one" in shown


def test_the_hooks_stand_down_for_the_client():
    program = script('using BisectRepro; record!(BisectRepro.start(), "x", 2)', "client.jl")
    capture("a.h5", *JULIA, program)
    assert [path.name for path in Path().glob("*.h5")] == ["a.h5"]
    with bisect_repro.load("a.h5") as trace:
        assert trace.recorded(0, "x") == 2
