#!/bin/sh
# Installs the `kiln` command from a release's archive, on Linux or macOS.
#
#   KILN_INSTALL_DIR   where it goes; the default is ~/.local/bin
#   KILN_RELEASE_URL   the folder that holds SHA256SUMS and the archives; the default is this copy's release
set -eu

# deploy/finish-release fills this in.
own_release=''

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

has() {
  command -v "$1" >/dev/null 2>&1
}

from_source='build Kiln from source with cargo install'

find_target() {
  system=$(uname -s)
  processor=$(uname -m)
  # A shell that runs under Rosetta says that it is on x86-64.
  if [ "$system" = Darwin ] && [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ]; then
    processor=aarch64
  fi
  case $processor in
  amd64) processor=x86_64 ;;
  arm64) processor=aarch64 ;;
  esac
  case $system in
  Linux) target=$processor-unknown-linux-gnu ;;
  Darwin) target=$processor-apple-darwin ;;
  MINGW* | MSYS* | CYGWIN*) fail "this script is not for Windows; unpack the release's archive, and put its bin folder on the PATH" ;;
  *) fail "there is no archive for $system; $from_source" ;;
  esac
}

# The line that says why the last tool failed.
complaint() {
  grep -v -e '^$' -e '^Giving up' "$work/log" | tail -n 1
}

download() {
  if has curl; then
    curl --fail --silent --show-error --location --connect-timeout 30 --speed-limit 1 --speed-time 60 \
      --output "$work/$1" "$release/$1"
  else
    wget -T 60 -t 1 -O "$work/$1" "$release/$1"
  fi 2>"$work/log" ||
    fail "could not download $release/$1 ($(complaint)); check the address and the network, and try again"
}

checksum() {
  if has sha256sum; then sha256sum; else shasum -a 256; fi <"$1" | cut -d ' ' -f 1
}

main() {
  [ $# -eq 0 ] || fail "this script takes no arguments; set KILN_INSTALL_DIR or KILN_RELEASE_URL instead"
  release=${KILN_RELEASE_URL:-$own_release}
  release=${release%/}
  [ -n "$release" ] || fail "this copy of the script belongs to no release; use a release's copy, or set KILN_RELEASE_URL"
  [ -n "${KILN_INSTALL_DIR:-${HOME:-}}" ] || fail "HOME is not set; set KILN_INSTALL_DIR"
  folder=${KILN_INSTALL_DIR:-$HOME/.local/bin}
  has curl || has wget || fail "there is nothing to download with; install curl"
  has sha256sum || has shasum || fail "there is nothing to check the download with; install sha256sum"
  { has tar && has gzip; } || fail "there is nothing to unpack with; install tar and gzip"
  find_target

  # Working inside the folder makes the last step a rename, which is atomic. /tmp may also forbid programs.
  work=$({ mkdir -p -- "$folder" && cd -- "$folder" >/dev/null && mktemp -d "$PWD/.kiln-install.XXXXXX"; } 2>/dev/null) ||
    fail "cannot write to $folder; set KILN_INSTALL_DIR to a folder of yours"
  trap 'rm -rf "$work"' EXIT
  trap 'exit 1' HUP INT TERM
  folder=${work%/*}
  [ ! -d "$folder/kiln" ] || fail "$folder/kiln is a folder; move it, or set KILN_INSTALL_DIR"

  # The list names the archive, so the script needs no version.
  download SHA256SUMS
  grep -q '^[0-9a-f]\{64\} ' "$work/SHA256SUMS" ||
    fail "$release/SHA256SUMS is not a list of checksums; check the address, and any proxy"
  line=$(grep "^[0-9a-f]\{64\} [ *]kiln-[0-9][0-9A-Za-z.+-]*-$target\.tar\.gz\$" "$work/SHA256SUMS" | head -n 1)
  [ -n "$line" ] || fail "the release has no archive for $target; $from_source"
  archive=kiln-${line#*kiln-}
  echo "Downloading $release/$archive"
  download "$archive"
  [ "$(checksum "$work/$archive")" = "${line%% *}" ] ||
    fail "$archive does not match its checksum, so it is damaged or was changed; try again, and report it if this stays"

  program=${archive%.tar.gz}/bin/kiln
  tar -xzof "$work/$archive" -C "$work" "$program" 2>"$work/log" ||
    fail "could not unpack $program ($(complaint)); check the free space in $folder"
  chmod 755 "$work/$program"
  version=$("$work/$program" --version 2>"$work/log" </dev/null) ||
    fail "the release's kiln does not run here ($(complaint)), and on Linux needs glibc 2.35 or later; $from_source"
  mv -f "$work/$program" "$folder/kiln" 2>"$work/log" ||
    fail "could not replace $folder/kiln ($(complaint)); set KILN_INSTALL_DIR to a folder of yours"

  echo "Installed $version as $folder/kiln"
  case :$PATH: in
  *:"$folder":* | *:"$folder"/:*) ;;
  *) echo "That folder is not on your PATH. Add this to your shell's profile: export PATH=\"$folder:\$PATH\"" ;;
  esac
}

# Nothing happens before this, and the braces keep a script that arrived only in part from running.
{ main "$@"; }
