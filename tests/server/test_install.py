"""The install script, against a release on loopback."""

import io
import os
import shutil
import subprocess
import tarfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support import ROOT

LINUX = "kiln-1.2.3-x86_64-unknown-linux-gnu"
TARGETS = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "aarch64-apple-darwin"]
OLD = "the kiln that was there"
# All that the script may rely on. `uname` is a stand-in, so that every system is tested on any.
TOOLS = "chmod curl cut grep gzip head mkdir mktemp mv rm sha256sum shasum tail tar"


class Release:
    """A release as the workflow makes it, and a home with an older Kiln."""

    def __init__(self, folder: Path) -> None:
        self.files, self.home, self.tools = (folder / it for it in ("files", "my home", "tools"))
        self.installed = self.home / ".local" / "bin" / "kiln"
        for path in (self.files, self.installed.parent, self.tools):
            path.mkdir(parents=True)
        self.installed.write_text(OLD)
        for tool in TOOLS.split():
            self.provide(tool)
        self.pretend("Linux", "x86_64")
        self.cut = ""
        self.server = HTTPServer(("127.0.0.1", 0), self.handler())
        self.url = f"http://127.0.0.1:{self.server.server_port}/download"
        for target in TARGETS:
            self.pack(f"kiln-1.2.3-{target}", f"echo kiln 1.2.3 {target}")
        self.finish()

    def handler(self) -> type[BaseHTTPRequestHandler]:
        release = self

        class Handler(BaseHTTPRequestHandler):
            def end_headers(self) -> None:
                # Otherwise wget sends its next request on the connection that is being closed.
                self.send_header("Connection", "close")
                super().end_headers()

            def do_GET(self) -> None:
                folder, name = self.path.rsplit("/", 1)
                if folder == "/download":
                    # As GitHub does.
                    self.send_response(302)
                    self.send_header("Location", f"/storage/{name}")
                    self.end_headers()
                elif folder == "/storage" and (release.files / name).is_file():
                    data = (release.files / name).read_bytes()
                    self.send_response(200)
                    self.send_header("Content-Length", str(len(data)))
                    self.end_headers()
                    self.wfile.write(data[: len(data) // 2] if name == release.cut else data)
                else:
                    self.send_error(404)

        return Handler

    def provide(self, tool: str) -> None:
        if path := shutil.which(tool):
            (self.tools / tool).symlink_to(path)

    def stand_in(self, tool: str, script: str) -> None:
        (self.tools / tool).write_text(f"#!/bin/sh\n{script}\n")
        (self.tools / tool).chmod(0o755)

    def pretend(self, system: str, processor: str) -> None:
        self.stand_in("uname", f"case $1 in -s) echo {system} ;; -m) echo {processor} ;; esac")

    def pack(self, name: str, script: str) -> None:
        data = f"#!/bin/sh\n{script}\n".encode()
        entry = tarfile.TarInfo(f"{name}/bin/kiln")
        entry.size, entry.mode = len(data), 0o755
        with tarfile.open(self.files / f"{name}.tar.gz", "w:gz") as archive:
            archive.addfile(entry, io.BytesIO(data))

    def finish(self) -> None:
        subprocess.run([ROOT / "deploy" / "finish-release", self.files, self.url], check=True)
        self.script = (self.files / "install.sh").read_text()

    def install(self, **variables: str) -> subprocess.CompletedProcess[str]:
        """Pipes the script into the shell, as `curl | sh` does."""
        env = {"HOME": str(self.home), "PATH": str(self.tools), **variables}
        return subprocess.run(
            ["/bin/sh"],
            input=self.script,
            env=env,
            text=True,
            capture_output=True,
            timeout=60,
            check=False,
        )

    def assert_installs(self, target: str = TARGETS[0], **variables: str) -> str:
        result = self.install(**variables)
        assert (result.returncode, result.stderr) == (0, "")
        assert subprocess.check_output([self.installed], text=True) == f"kiln 1.2.3 {target}\n"
        assert os.listdir(self.installed.parent) == ["kiln"]
        return result.stdout

    def assert_refuses(self, *words: str, **variables: str) -> None:
        result = self.install(**variables)
        [line] = result.stderr.splitlines()
        assert result.returncode == 1 and line.startswith("error: ")
        assert all(word in line for word in words), line
        self.assert_untouched()

    def assert_untouched(self) -> None:
        assert self.installed.read_text() == OLD
        assert os.listdir(self.installed.parent) == ["kiln"]


@pytest.fixture
def release(tmp_path: Path) -> Iterator[Release]:
    release = Release(tmp_path)
    threading.Thread(target=release.server.serve_forever, args=[0.01], daemon=True).start()
    with release.server:
        yield release
        release.server.shutdown()


@pytest.mark.parametrize(
    ("system", "processor", "target"),
    [
        ("Linux", "x86_64", "x86_64-unknown-linux-gnu"),
        ("Linux", "aarch64", "aarch64-unknown-linux-gnu"),
        ("Darwin", "arm64", "aarch64-apple-darwin"),
    ],
)
def test_it_takes_the_archive_for_the_system(
    release: Release, system: str, processor: str, target: str
) -> None:
    release.pretend(system, processor)
    release.assert_installs(target)


def test_it_sees_through_rosetta(release: Release) -> None:
    release.pretend("Darwin", "x86_64")
    release.stand_in("sysctl", "echo 1")
    release.assert_installs("aarch64-apple-darwin")


def test_a_running_kiln_keeps_its_file(release: Release) -> None:
    with release.installed.open() as running:
        release.assert_installs()
        assert running.read() == OLD


def test_it_mentions_the_path_only_if_that_lacks_the_folder(release: Release) -> None:
    assert "not on your PATH" in release.assert_installs()
    assert "PATH" not in release.assert_installs(PATH=f"{release.tools}:{release.installed.parent}")


def test_variables_choose_the_release_and_the_folder(release: Release) -> None:
    release.script = release.script.replace(release.url, f"{release.url}/gone")
    release.assert_refuses("/gone/SHA256SUMS", "404")
    release.installed = release.home / "new" / "folder" / "kiln"
    release.assert_installs(
        KILN_RELEASE_URL=f"{release.url}/", KILN_INSTALL_DIR=str(release.installed.parent)
    )


def test_the_checkouts_copy_asks_for_a_release(release: Release) -> None:
    release.script = (ROOT / "deploy" / "install.sh").read_text()
    release.assert_refuses("no release", "KILN_RELEASE_URL")


def test_a_wrong_checksum_is_refused_before_anything_runs(release: Release) -> None:
    release.pack(LINUX, 'echo >"$HOME/ran"')
    release.assert_refuses(LINUX, "does not match its checksum")
    assert not (release.home / "ran").exists()


@pytest.mark.parametrize("tool", ["curl", "wget"])
def test_a_download_that_is_cut_or_missing_is_refused(release: Release, tool: str) -> None:
    if not shutil.which(tool):
        pytest.skip(f"there is no {tool}")
    (release.tools / "curl").unlink(missing_ok=True)
    release.provide(tool)
    release.cut = f"{LINUX}.tar.gz"
    release.assert_refuses("could not download", LINUX, "byte", "try again")
    (release.files / release.cut).unlink()
    release.assert_refuses("could not download", LINUX, "404")


def test_a_web_page_in_place_of_the_checksums_is_refused(release: Release) -> None:
    (release.files / "SHA256SUMS").write_text("<html>Sign in to this network</html>")
    release.assert_refuses("not a list of checksums")


@pytest.mark.parametrize(
    ("system", "processor", "words"),
    [
        ("Linux", "riscv64", ["riscv64-unknown-linux-gnu", "from source"]),
        ("Darwin", "x86_64", ["x86_64-apple-darwin", "from source"]),
        ("FreeBSD", "amd64", ["FreeBSD", "from source"]),
        ("MINGW64_NT-10.0", "x86_64", ["Windows", "unpack"]),
    ],
)
def test_another_system_is_told_what_to_do(
    release: Release, system: str, processor: str, words: list[str]
) -> None:
    release.pretend(system, processor)
    release.assert_refuses(*words)


def test_a_program_that_does_not_start_replaces_nothing(release: Release) -> None:
    release.pack(LINUX, "echo GLIBC_2.35 not found >&2; exit 1")
    release.finish()
    release.assert_refuses("does not run here", "GLIBC_2.35 not found", "from source")


def test_a_folder_that_cannot_be_made_is_named(release: Release) -> None:
    folder = str(release.installed / "bin")
    release.assert_refuses(folder, "KILN_INSTALL_DIR", KILN_INSTALL_DIR=folder)


def test_a_script_that_arrives_in_part_does_nothing(release: Release) -> None:
    whole = release.script.rstrip()
    for missing in [*range(1, 16), *range(16, len(whole), 400)]:
        release.script = whole[:-missing]
        release.install()
        release.assert_untouched()
