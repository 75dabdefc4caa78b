"""Unmodified programs on real DL4J and a real JDK. test_contract.py has a convolutional network."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from dl4j_support import PROJECT, TESTS, built, jars
from support import capture, dl4j, require, run, script

import bisect_repro
from bisect_repro.launch.hooks import programs_in
from bisect_repro.trace.events import Kind, Look, Note
from bisect_repro.trace.reader import Reader


def printed_by(command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_at_its_line(finding, cause, fix):
    assert finding["cause"] == cause, finding
    assert (finding["origin"] or finding["stack"])[0]["source"].endswith("// fault"), finding
    assert fix in " ".join(finding["fix"]), finding


def assert_proven(arguments, cause, fix, env=None):
    done = run("check", "--json", *arguments, env=env)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    [finding] = report["findings"]
    assert_at_its_line(finding, cause, fix)
    assert (finding["confidence"], report["check"]["verified"]) == ("proven", True), done.stderr
    return report


def compared(command):
    for output in ("a.h5", "b.h5"):
        capture(output, *command)
    return json.loads(run("compare", "a.h5", "b.h5", "--json").stdout)


def test_a_seeded_program_agrees_with_itself_and_is_not_disturbed():
    command = dl4j("Everything")
    plain = printed_by(command)
    assert [capture(output, *command).stdout for output in ("a.h5", "b.h5")] == [plain, plain]
    assert bisect_repro.compare("a.h5", "b.h5").verdict == "identical"
    assert len(list(Path().glob("a.thread*.h5"))) == 5  # a thread, three tasks and a shutdown hook

    with Reader("a.h5") as recorded:
        sites, environment = recorded.sites, recorded.environment
    layers = {(site.kind, site.module) for site in sites}
    for name in ("convolution", "both", "frozen", "lstm", "hidden"):
        assert {(Kind.LAYER, name), (Kind.GRADIENT, name), (Kind.OP, name)} <= layers, name
    assert (Kind.OP, "matmul") in layers  # the name of an op in a SameDiff graph
    assert {"gemm", "scatterUpdate", "dropout_inverted", "multi_head_dot_product_attention"} <= {s.op for s in sites}
    assert {Look.MODEL, Look.GRADIENTS, Look.OPTIMIZER, Look.UPDATE, Look.SAVED, Look.FINAL} <= {s.op for s in sites}
    names = {slot.name for site in sites for slot in site.slots}
    assert {"lstm.prevMem", "simple.tbptt.prevAct", "updater.learningRateSchedule.decayRate", "w"} <= names
    assert not [slot for site in sites for slot in site.slots if slot.note is Note.UNSEEN]
    assert all(site.stack for site in sites if site.op != Look.FINAL)
    assert (environment["back end"], environment["cudnnAlgoMode"]) == ("CpuBackend", "PREFER_FASTEST")


def test_mistakes_stay_exceptions_and_values_are_read_in_order():
    command = dl4j("Misuse")
    plain = printed_by(command)
    assert capture("a.h5", *command).stdout == plain
    assert plain.count("Exception") == 3
    with bisect_repro.load("a.h5") as trace:
        assert np.array_equal(trace.activation(1, "hidden"), json.loads(plain.splitlines()[-1]))


@pytest.mark.parametrize(
    ("program", "fix"), [("NoSeed", "Add .seed(1234) to the builder"), ("Prefetch", "getNewRandomInstance(1234)")]
)
def test_a_missing_seed_is_proven(program, fix):
    assert assert_proven(["--", *dl4j(program)], "rng", fix)["check"]["runs"] == 5


def test_rows_that_a_shuffled_list_picks_in_a_run_that_is_stopped():
    """Views are taken by no op. The program goes on for a while after its last recorded step, and prints."""
    report = assert_proven(
        ["--max-steps", 3, "--", *dl4j("ShuffledRows", sources=TESTS)], "rng", "seeded java.util.Random"
    )
    assert report["check"]["steps"] == 3


def test_a_seed_of_zero():
    finding = compared(dl4j("ZeroSeed"))["findings"][0]
    assert_at_its_line(finding, "rng", "other than 0")
    assert finding["summary"].endswith("has no fixed seed")


def test_a_random_op_in_a_graph_in_a_jar_of_the_frameworks_own_package():
    require("javac", "mvn")
    manifest = script("Class-Path: " + " \n ".join(jars(built()).split(os.pathsep)) + "\n", "manifest")
    main = "org.deeplearning4j.examples.Noise"
    packed = ["-C", built() / "target" / "classes", "org"]
    subprocess.run(["jar", "cfme", "app.jar", manifest, main, *packed], check=True)
    [finding] = compared(["java", f"-Dbisectrepro.sources={TESTS}", "-jar", "app.jar"])["findings"]
    assert_at_its_line(finding, "rng", "through a placeholder")


def test_a_shuffle_under_maven():
    require("javac", "mvn")
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    shutil.copytree(built() / "target", "target")
    [finding] = compared(["mvn", "-B", "-q", "exec:java", "-Dexec.mainClass=Shuffle"])["findings"]
    assert_at_its_line(finding, "rng", "as in shuffle(1234)")
    assert finding["stack"][0]["file"] == "src/main/java/Shuffle.java"


def test_recurrent_state_is_proven():
    command = dl4j("RecurrentState")
    assert_proven(
        ["--against", " ".join([*command, "preview"]), "--", *command], "state-reuse", "rnnClearPreviousState"
    )


def test_the_thread_count_is_proven():
    one, two = (["env", f"OMP_NUM_THREADS={count}", *dl4j("ThreadCount")] for count in (1, 2))
    assert_proven(["--against", " ".join(two), "--", *one], "threads", "OMP_NUM_THREADS=1")


def test_the_race_in_scatter_add_is_proven():
    arguments = ["--runs", 2, "--", *dl4j("ScatterAdd")]
    report = assert_proven(arguments, "atomic-reduction", "OMP_NUM_THREADS=1", env={"OMP_NUM_THREADS": "2"})
    assert report["findings"][0]["op"] == "scatter_add"


def test_a_program_that_calls_the_client_is_recorded_by_that_alone():
    capture("a.h5", *dl4j("ByHand"))
    assert [path.name for path in Path().glob("*.h5")] == ["a.h5"]
    with Reader("a.h5") as recorded:
        assert {site.kind for site in recorded.sites} == {Kind.RECORD}


PLAIN = """
    public class Plain {
        public static void main(String[] arguments) {
            java.util.List<Integer> order = new java.util.ArrayList<>();
            for (int number = 0; number < 30; number++) order.add(number);
            java.util.Collections.shuffle(order); // fault
            System.out.println("order " + order);
        }
    }
"""


def test_java_with_no_framework_through_a_script():
    require("javac", "mvn")
    subprocess.run(["javac", script(PLAIN, "Plain.java")], check=True)
    assert_proven(["--", "sh", script("java Plain", "run.sh")], "rng", "Pass a seeded java.util.Random")


def test_what_the_agent_needs_is_named(tmp_path):
    require("javac")
    Path("bin").mkdir()
    for tool in ("java", "javac"):
        Path("bin", tool).symlink_to(shutil.which(tool))
    subprocess.run(["javac", script(PLAIN, "Plain.java")], check=True)
    without_maven = {"PATH": str(tmp_path / "bin"), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    done = run("capture", "-o", "a.h5", "--", "java", "Plain", env=without_maven)

    assert (done.returncode, done.stdout[:6]) == (2, "order ")
    assert "It needs Maven, to fetch Byte Buddy, and mvn is not on PATH." in done.stderr
    assert os.listdir(tmp_path / "cache" / "bisect-repro") == []


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command", "starts_java"),
    [
        ("python train.py --language javanese", False),
        ("sh outer.sh", True),
        ("sh comment.sh", False),
        ("env A=1 /opt/jdk/bin/java Main", True),
        ("python data.txt", False),
    ],
)
def test_only_a_command_that_may_start_java_gets_the_agent(command, starts_java):
    script("sh inner.sh", "outer.sh")
    script('exec "$JAVA_HOME/bin/java" Main', "inner.sh")
    script("# not java\npython train.py", "comment.sh")
    script("java is an island", "data.txt")
    assert ("java" in programs_in(command.split())) == starts_java
