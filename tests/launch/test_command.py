import errno
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags

from launch.command import Command, execute_command
from launch.dispatch import COMMANDS, dispatch_command
from saljax_common.errors import SaljaxError, UsageError


def define_flags(values):
    flags.DEFINE_string("output_dir", None, "A string flag.", values)
    flags.DEFINE_bool("resume", None, "A boolean flag.", values)


def make_command(run):
    return Command("try", "A test command.", define_flags, run)


def parse_flags(*arguments):
    """Returns the --output_dir, --resume and positional arguments that a command receives."""
    calls = []

    def record_call(values, positional_arguments):
        calls.append((values.output_dir, values.resume, positional_arguments))
        return 0

    assert execute_command(make_command(record_call), arguments) == 0
    return calls[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a --output-dir x b", ("x", None, ["a", "b"])),
        ("--resume false a", (None, False, ["a"])),
        ("--resume a", (None, True, ["a"])),
        ("--resume=False", (None, False, [])),
        ("--noresume", (None, False, [])),
        (
            "--output_dir=~/x,~/y~",
            (os.path.expanduser("~/x,") + os.path.expanduser("~/y~"), None, []),
        ),
        ("-- --help -a.jpg", (None, None, ["--help", "-a.jpg"])),
        ("-v DEBUG", (None, None, [])),
    ],
)
def test_flag_syntax_variants_are_parsed(arguments, expected):
    assert parse_flags(*arguments.split()) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "--output_dir=mes photos é\n--resume\na",
        "--output_dir mes photos é  \r\n\r\n  # Why\r\n--resume  # Again\r\na\r\n",
        '--output_dir = "mes photos é" \\\r--resume true\r"a"',
        "a --output_dir='mes photos é' --resume",
    ],
)
def test_flag_file_syntax_and_encodings_are_parsed(tmp_path, encoding, text):
    (tmp_path / "flags").write_bytes(text.encode(encoding))
    flag_file = f"--flagfile={tmp_path / 'flags'}"
    assert parse_flags("--noresume", flag_file) == ("mes photos é", True, ["a"])
    assert parse_flags(flag_file, "--noresume")[1] is False


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('--output_dir="take # 3"', ("take # 3", None, [])),
        ("--output_dir 'a # b --c' #Why --resume", ("a # b --c", None, [])),
        ('--output_dir="a" # "b"', ("a", None, [])),
        ("--output_dir=take #3", ("take #3", None, [])),
        ("--output_dir #fff", ("#fff", None, [])),
        ("--output_dir=take # 2 --resume", ("take # 2", True, [])),
        ("--output_dir=Bob's  # It's his --resume", ("Bob's", None, [])),
        ("--output_dir=", ("", None, [])),
        ("--resume # a=b", (None, True, [])),
        ("--resume=false # Why", (None, False, [])),
        ("take # 2", (None, None, ["take # 2"])),
        ("Run # 1=take # 2", (None, None, ["Run # 1=take # 2"])),
        ("A=take # 2,b", (None, None, ["A=take # 2,b"])),
        ("a.jpg # Why", (None, None, ["a.jpg"])),
    ],
)
def test_flag_file_distinguishes_comments_from_values(tmp_path, monkeypatch, line, expected):
    monkeypatch.chdir(tmp_path)
    Path("take # 2").mkdir()
    Path("flags").write_text(line)
    assert parse_flags("--flagfile=flags") == expected


@pytest.mark.parametrize("source", ["my_parts", "my_parts.py", "a/random.py", "a/my-parts.v2.py"])
def test_import_runs_code_once_and_disables_export_cache(tmp_path, monkeypatch, capsys, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SALJAX_CODE_DIGEST", "digest")
    monkeypatch.setattr(sys, "path", [*sys.path])
    path = Path(source.removesuffix(".py") + ".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text("import my_sibling; print(my_sibling.TEXT)")
    path.with_name("my_sibling.py").write_text("TEXT = 'Imported'")
    parse_flags(f"--import={source}", f"--import={path.resolve()}")
    assert capsys.readouterr().out == "Imported\n" and "SALJAX_CODE_DIGEST" not in os.environ
    assert hasattr(sys.modules["random"], "shuffle")
    for name in ("my_parts", "my_sibling"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--outdir=x", "outdir"),
        ("--output_dir --resume", "needs a value"),
        ("--resume=maybe", "maybe"),
        ("--verbosity=1", "error|warning|info|debug"),
        ("--flagfile=gone", "cannot read the flag file gone"),
        ("--flagfile=latin", "save it as UTF-8"),
        ("--flagfile=loop", "includes itself"),
        ("--flagfile=ambiguous", "line 2: the # in 'take # 3' may start a comment"),
        ("--import=gone.py", "no such file"),
        ("--import=gone.parts", "not an importable module"),
        ("--import=./parts", "not an importable module"),
    ],
)
def test_invalid_flag_is_reported_in_one_line(
    tmp_path, monkeypatch, capsys, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    Path("latin").write_bytes(b"--output_dir=caf\xe9\n")
    Path("ambiguous").write_text("\n--output_dir=take # 3")
    Path("loop").write_text("--flagfile=loop")
    assert execute_command(make_command(lambda *_: 0), arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UsageError("Wrong."), 2, "Wrong."),
        (SaljaxError("Failed."), 1, "Failed."),
        (OSError(errno.EACCES, "Permission denied", "out"), 1, "out: Permission denied."),
        (KeyboardInterrupt(), 130, "interrupted."),
    ],
)
def test_exception_maps_to_one_line_and_exit_status(capsys, error, status, message):
    def raise_error(*_):
        raise error

    assert execute_command(make_command(raise_error), []) == status
    assert capsys.readouterr().err == f"saljax try: {message}\n"


def test_logs_go_to_stderr_and_log_dir_at_requested_verbosity(tmp_path, capsys):
    logging_command = make_command(lambda *_: logging.getLogger("saljax").info("Hello") or 0)
    execute_command(logging_command, ["--verbosity=warning"])
    assert capsys.readouterr() == ("", "")
    execute_command(logging_command, [f"--log_dir={tmp_path}"])
    assert capsys.readouterr() == ("", "Hello\n")
    assert (tmp_path / "saljax-try.log").read_text().endswith(" Hello\n")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--help", 0, "train bsfe"),
        ("--version", 0, "saljax 0."),
        ("help predict", 0, "--output_dir"),
        ("", 2, "Usage"),
        ("predcit a.jpg", 2, "did you mean `saljax predict`"),
        ("train --config=vit", 2, "specify a method"),
    ],
)
def test_dispatcher_prints_help_version_and_usage_errors(capsys, arguments, status, text):
    assert dispatch_command(arguments.split()) == status
    assert text in capsys.readouterr()[status > 0]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_every_flag(name, capsys):
    values = flags.FlagValues()
    COMMANDS[name].define_flags(values)
    assert dispatch_command([*name.split(), "--help"]) == 0
    text = capsys.readouterr().out
    assert all(f"{flag}:" in text for flag in [*values, "flagfile", "verbosity"])


def test_help_imports_no_slow_libraries():
    code = """
import sys
from launch.dispatch import COMMANDS, dispatch_command
assert not any(dispatch_command([*name.split(), "--help"]) for name in COMMANDS)
sys.exit(" ".join({"jax", "numba", "scipy", "matplotlib"} & set(sys.modules)) or 0)"""
    root = Path(__file__).resolve().parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, check=True, stdout=subprocess.DEVNULL)


def test_suggestion_requires_a_close_match(capsys):
    for arguments in (["predict", "a.jpg", "-o", "out"], ["remove"]):
        assert dispatch_command(arguments) == 2
        assert "did you mean" not in capsys.readouterr().err.lower()


@pytest.mark.parametrize(
    ("redirection", "status", "stderr_line_count"),
    [(">&-", 0, 0), (">/dev/full", 1, 1), ("2>&- >&-", 0, 0)],
)
def test_closed_or_full_stdout_prints_no_traceback(redirection, status, stderr_line_count):
    command = ["sh", "-c", f'"$0" -m launch models {redirection}', sys.executable]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert (process.returncode, len(process.stderr.splitlines())) == (status, stderr_line_count)
