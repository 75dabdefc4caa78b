"""Nothing that names a person or a machine, and no secret, leaves in a report or a bundle."""

import zipfile
from pathlib import Path

import pytest
from report_support import checked, program, write_pair

from bisect_repro.reports.privacy import Scrubber

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def someones_machine(monkeypatch):
    monkeypatch.setenv("HOME", "/nfs/people/marguerite")
    monkeypatch.setattr("getpass.getuser", lambda: "marguerite")
    monkeypatch.setattr("socket.gethostname", lambda: "bigbox7.lab.example")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("/nfs/people/marguerite/project/train.py:4", "~/project/train.py:4"),
        ("open('/home/other/x') or '/Users/j.doe/y'", "open('~/x') or '~/y'"),
        (r"C:\Users\Jane\train.py", r"~\train.py"),
        ("/root/train.py", "~/train.py"),
        ("/mnt/home/bob/train.py", "~/train.py"),
        ("/scratch/marguerite/run", "/scratch/<user>/run"),
        ("tcp://bigbox7.lab.example:29500 on bigbox7", "tcp://<host>:29500 on <host>"),
        ('wandb.login(key="abc def")', 'wandb.login(key="<redacted>")'),
        ("os.environ['HF_TOKEN'] = 'abc'", "os.environ['HF_TOKEN'] = '<redacted>'"),
        ('os.getenv("DB_PASSWORD", "abc")', 'os.getenv("DB_PASSWORD", "<redacted>")'),
        ('add_argument("--api-key", default="abc")', 'add_argument("--api-key", default="<redacted>")'),
        ('load(config={"apiKey": "abc"})', 'load(config={"apiKey": "<redacted>"})'),
        ('load(name="x", token="cut short here', 'load(name="x", token="<redacted>'),
        (
            "sh -c 'API_KEY=abc run --password abc --lr 1'",
            "sh -c 'API_KEY=<redacted> run --password <redacted> --lr 1'",
        ),
        ("https://me:abc@store.example/x?token=abc&y=1", "https://<redacted>@store.example/x?token=<redacted>&y=1"),
        (f"login('hf_{'a1' * 12}')", "login('<redacted>')"),
        (f"run {'0f' * 20}", "run <redacted>"),
    ],
)
def test_private_text_is_replaced_once_and_for_all(text, left):
    assert Scrubber().text(text) == left
    assert Scrubber().text(left) == left


@pytest.mark.parametrize(
    "text",
    [
        "sorted(files, key=len)",
        "attention(query, key=key, value=value)",
        "tokenizer = load('bert')",
        "python train.py --max-tokens 512 --token-dim 64",
        "data/home/index.csv and data/root/x",
        "KEY = jax.random.key(0)",
        "encoder.layers.0.attention.key",
    ],
)
def test_ordinary_code_is_left_alone(text):
    assert Scrubber().text(text) == text


def test_a_short_user_name_goes_from_paths_but_not_from_code():
    scrubber = Scrubber(paths=["/home/max/project"])

    assert scrubber.text("aten.max of max(x) at /scratch/max/a.py") == "aten.max of max(x) at /scratch/<user>/a.py"


def test_secret_arguments_go_from_the_command_and_from_wherever_they_recur():
    command = ["train", "--auth-token", "p4ss w0rd", "db.password=x", "--master-addr=node9.example", "--lr", "0.1"]
    scrubber = Scrubber([command])

    assert scrubber.command(command)[1:] == [
        *("--auth-token", "<redacted>", "db.password=<redacted>", "--master-addr=<redacted>", "--lr", "0.1")
    ]
    assert scrubber.text("failed with p4ss w0rd on node9.example") == "failed with <redacted> on <redacted>"


def private_pair():
    command = ["/home/ferdinand/venv/bin/python", "train.py", "--api-key", "s3cr3t-one", "--out=/scratch/ferdinand"]
    notes = [
        ("run", {"command": command, "folder": "/nfs/people/marguerite/project"}),
        ("environment", {"system": "Linux on bigbox7", "WANDB_API_KEY": "s3cr3t-two"}),
        ("blind spot", "Could not read /home/ferdinand/data."),
    ]
    return write_pair(file="/home/ferdinand/lib/model.py", source="y = f(x, password='s3cr3t-three')", notes=notes)


def leaks(data):
    return [word for word in (b"ferdinand", b"marguerite", b"bigbox7", b"s3cr3t", b"/nfs/") if word in data]


@pytest.mark.parametrize("values", [[], ["--include-values"]])
def test_nothing_private_is_in_any_output(values, capsys):
    pair = private_pair()
    files = ["r.html", "r.md", "r.json", "r.txt"]

    text = program(capsys, "compare", *pair, "--bundle", "t.zip", *values, *(f"--report={name}" for name in files)).out
    others = [program(capsys, *words).out for words in (["compare", *pair, "--json"], ["show", pair[0]])]

    assert leaks(pair[0].read_bytes()) == [b"ferdinand", b"marguerite", b"bigbox7", b"/nfs/"]
    assert "~/lib/model.py:7" in text and "--api-key '<redacted>'" in text
    with zipfile.ZipFile("t.zip") as archive:
        members = [archive.read(name) for name in archive.namelist()]
    outputs = [*members, *(Path(name).read_bytes() for name in files), *(each.encode() for each in (text, *others))]
    assert leaks(b"".join(outputs)) == []


def test_what_check_adds_is_scrubbed_too():
    report = checked(
        *write_pair(),
        command=["python", "train.py", "--token=s3cr3t"],
        folder="/home/ferdinand/project",
        environment={"HF_TOKEN": "s3cr3t-two", "PYTHONHASHSEED": "0"},
        notes=["Its files are in /scratch/ferdinand."],
    )

    assert leaks(str(report.to_dict()).encode()) == []
    assert "PYTHONHASHSEED=0" in str(report)
