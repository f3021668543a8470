"""The daemon's options, from flags, variables and a TOML file."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from plateful.cli import main
from plateful.cli.serve import run_daemon
from support.helpers import run_cli

SETTINGS = '# Till 3\ndata = "Küche"\nstorage_mib = 4000\nbackend = "cpu"\nlisten = ["unix:s"]\n'


@pytest.fixture
def parse_settings(tmp_path, monkeypatch):
    """A function that returns the options that `serve` receives, or else its error output."""
    captured_options = {}
    monkeypatch.setattr(run_daemon, "callback", lambda **options: captured_options.update(options))

    def run(content, *flags, **variables):
        file = tmp_path / "plateful.toml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        result = CliRunner().invoke(main, ["serve", "--config", str(file), *flags], env=variables)
        assert result.exception is None or isinstance(result.exception, SystemExit)
        return result.output if result.exit_code else dict(captured_options)

    return run


def test_flag_overrides_variable_which_overrides_file(parse_settings):
    environment = {"PLATEFUL_SERVE_STORAGE_MIB": "5"}
    assert parse_settings(SETTINGS)["storage_mib"] == 4000
    assert parse_settings(SETTINGS, **environment)["storage_mib"] == 5
    assert parse_settings(SETTINGS, "--storage-mib", "6", **environment)["storage_mib"] == 6
    assert parse_settings(SETTINGS, PLATEFUL_SERVE_LISTEN="a:1 b:2")["listen"] == ("a:1", "b:2")


def test_settings_paths_are_relative_to_file_directory(parse_settings, tmp_path):
    (tmp_path / "keys").mkdir()
    options = parse_settings(SETTINGS + 'trust = "keys"')
    assert (options["data"], options["trust"]) == (tmp_path / "Küche", (tmp_path / "keys",))
    assert options["listen"] == (f"unix:{tmp_path}/s",)


@pytest.mark.parametrize(
    "content",
    [
        SETTINGS.encode("utf-8-sig"),
        SETTINGS.encode("utf-16"),
        SETTINGS.encode("cp1252"),
        SETTINGS.replace("\n", "\r\n"),
        SETTINGS.replace("storage_mib = 4000", 'Storage-MiB = "4000"'),
        SETTINGS.replace('"cpu"', '" CPU "'),
        SETTINGS.replace('"cpu"', '"\uff43\uff50\uff55."'),
        SETTINGS.replace("\n", "\r"),
        SETTINGS.replace(" = ", "\xa0=\xa0"),
        SETTINGS.replace("ü", "u\u0308"),
        SETTINGS.replace("storage_mib", "--storage-mib"),
        SETTINGS.replace("storage_mib", "storageMiB"),
        SETTINGS.replace("storage_mib", "PLATEFUL_SERVE_STORAGE_MIB"),
        f"```toml\n{SETTINGS}```\n",
        f"[serve]\n{SETTINGS}",
        f"[plateful.serve]\n{SETTINGS}",
    ],
)
def test_settings_accept_common_encodings_and_spellings(parse_settings, content):
    assert parse_settings(content) == parse_settings(SETTINGS)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "is empty"),
        ("storage_mb = 1", "did you mean storage_mib?"),
        ("storage_mib = 0", "storage_mib: 0 is not in the range"),
        ("storage_mib = true", "storage_mib: 'True' is not"),
        ("storage_mib = 1\nstorage-mib = 2", "set twice"),
        ('backend = "gpu"', "backend: 'gpu' is not one of"),
        ('backend = ["cpu", "auto"]', "takes one value"),
        ('data = ""', "data: '' is not a valid value"),
        ('data = "~no-such-user/x"', "data: "),
        ("\ndata = /var/lib", "line 2"),
        ("[network]\nlisten = 1", "no setting 'network'; write each setting at the top level"),
        ("storage_mib = 1\nstorage_mib = 2", "storage_mib is set twice"),
        ("storage_mib = 1\n[serve]\nstorage_mib = 2", "storage_mib is set twice"),
        ("backend = cpu", "write text in quotes"),
        ("backend = \u201ccpu\u201d", "straight quotes"),
        ("backend: cpu", "KEY = VALUE"),
        ("backend =", "the value is missing"),
        ("; note", "a comment starts with #"),
        ("storage mib = 1", "a key has no spaces"),
        ("storage_mib = 4 GB", "no unit"),
        ("storage_mib = 4,000", "no unit"),
        ("storage_mib = 4.000", "not a valid integer"),
        ('data = "C:\\Users"', "single quotes"),
        ('data = "$NO_SUCH_VARIABLE/x"', "$NO_SUCH_VARIABLE is not set"),
        ("device_name = 1.10", "expected text in quotes, got a float"),
        ("group = false", "expected text in quotes, got a bool"),
        ('listen = "a:1", "b:2"', "a list in brackets"),
        ('listen = "unix:s, b:2"', "several addresses as a list"),
        ('listen = ["a:1",', "end of document"),
        (b"\x89PNG\0\0\0\x01\x02", "not text"),
        pytest.param("#" * 2**21, "too large", id="large"),
    ],
)
def test_invalid_settings_error_names_file_and_cause(parse_settings, content, expected_message):
    error = parse_settings(content)
    assert "plateful.toml" in error
    assert expected_message in error


def test_settings_path_expands_variables_unless_it_exists_as_written(parse_settings, tmp_path):
    assert parse_settings('data = "${SITE}/d"', SITE="/srv")["data"] == Path("/srv/d")
    (directory := tmp_path / "$SITE u\u0308").mkdir()
    assert parse_settings(f'data = "{directory.name}"', SITE="x")["data"] == directory


def test_installer_settings_are_valid_with_optional_keys_enabled(parse_settings, tmp_path):
    (tmp_path / "trusted").mkdir()
    (tmp_path / "device.pem").touch()
    text = (Path(__file__).parents[2] / "deploy/jetson/plateful.toml").read_text()
    options = parse_settings(text.replace("# identity", "identity").replace("# metrics", "metrics"))
    assert options["data"] == Path("/var/lib/plateful")
    assert options["identity"] == tmp_path / "device.pem"
    assert (options["group"], options["kiosk_group"]) == ("plateful", "plateful-kiosk")


def test_daemon_applies_settings_file(start_daemon, tmp_path):
    (file := tmp_path / "s.toml").write_text('storage_mib = 7\nlearner = "auto"')
    status = start_daemon("--config", file).client.status()
    assert (status.storage_budget_bytes, status.learner) == (7 << 20, "auto")


def test_settings_resolve_non_ascii_path_in_c_locale(tmp_path):
    (tmp_path / "Küche").touch()
    (file := tmp_path / "s.toml").write_text(SETTINGS)
    ascii_environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "is a file" in run_cli("serve", "--config", file, env=ascii_environment).stderr
