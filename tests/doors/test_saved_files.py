"""Files as Windows and editors save them, and paths as people mistype them."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed448

from appliance.analytics.export import export
from appliance.cli.common import Invocation
from appliance.client.connection import Connection, read_token
from appliance.errors import Invalid
from appliance.host.backup import scheduled
from appliance.host.backup.sealing import passphrase_in
from appliance.host.certificates import CertificateFiles
from appliance.host.home import Home
from appliance.tenants.sheets import decode
from tests.support.certificates import write_certificate
from tests.support.usage_folder import NOW, open_books

WINDOWS = pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])


def as_on_windows(text, encoding):
    return text.replace("\n", "\r\n").encode(encoding)


@WINDOWS
def test_a_token_file(tmp_path, encoding):
    (tmp_path / "token").write_bytes(as_on_windows("tbop-0123\n", encoding))
    assert read_token(tmp_path / "token") == "tbop-0123"


@WINDOWS
def test_a_scheduled_backup_reads_its_passphrase_as_restore_will(tmp_path, monkeypatch, encoding):
    content, file = as_on_windows("grüne Pferde \n", encoding), tmp_path / "backup.passphrase"
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    file.write_bytes(content)
    assert scheduled._passphrase() == passphrase_in(io.BytesIO(content)) == "grüne Pferde "
    file.write_bytes(as_on_windows("two lines,\nwhich restore cannot be given\n", encoding))
    with pytest.raises(Invalid, match="one line"):
        scheduled._passphrase()


@WINDOWS
def test_granian_gets_a_certificate_as_plain_pem(tmp_path, encoding):
    write_certificate(tmp_path)
    files = CertificateFiles(tmp_path / "chain.pem", tmp_path / "key.pem")
    plain = [file.read_text() for file in (files.chain, files.key)]
    for file, text in zip((files.chain, files.key), plain, strict=True):
        file.write_bytes(as_on_windows(text.replace("\n", " \n"), encoding))
    certificate = files.load()
    assert [Path(path).read_text() for path in certificate.for_granian[1:3]] == plain
    certificate.close()


@pytest.mark.parametrize(
    "make_key", [ed448.Ed448PrivateKey.generate, lambda: ec.generate_private_key(ec.SECP521R1())]
)
def test_a_key_that_would_end_granian_is_refused(tmp_path, make_key):
    write_certificate(tmp_path, key=make_key())
    with pytest.raises(Invalid, match="kind of key that cannot be served"):
        CertificateFiles(tmp_path / "chain.pem", tmp_path / "key.pem").load()


def test_a_query_from_powershell_is_answered_on_a_terminal_without_unicode(home, store):
    open_books(store)
    export(home, store, NOW)
    done = subprocess.run(
        [sys.executable, "-m", "appliance", "sql", "-", "--home", home.root],
        input=as_on_windows("-- Umsätze\nSELECT 'é日' AS name;\n", "utf-16"),
        env=os.environ | {"PYTHONIOENCODING": "latin-1"},
        capture_output=True,
    )
    assert done.stdout.decode("latin-1").split()[-1] == "é\\u65e5", done.stderr


def test_a_loop_of_links_and_an_unknown_user_are_only_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    assert Home.find("loop").sockets == Path.cwd() / "loop/run/sockets"
    assert Home.find("~nobody-here/a").root == Path.cwd() / "~nobody-here/a"


@pytest.mark.parametrize("encoding", ["\udcff", "a\0", "undefined", "hex"])
def test_what_is_no_encoding_is_said_to_be_none(encoding):
    with pytest.raises(Invalid, match="not an encoding"):
        decode(b"name\n", encoding)


@pytest.mark.parametrize("length", [65_400, 70_000])
def test_a_name_too_long_for_a_url_is_refused_before_it_is_sent(home, length):
    with Connection(home) as connection, pytest.raises(Invalid, match="too long"):
        connection.get("/keys", object, tenant="x" * length)


def test_a_files_name_that_is_not_utf8_can_be_printed_as_json(home, capsys):
    Invocation(home, as_json=True).show({"path": os.fsdecode(b"caf\xe9")}, str)
    assert os.fsencode(json.loads(capsys.readouterr().out)["path"]) == b"caf\xe9"
