"""Compiles HLSL as wgpu does: `compile_hlsl.py dxc|fxc COMPILER.dll KERNEL.hlsl...`.

This runs in a Python for Windows, under Wine. For each kernel it prints a line of JSON: null if the
compiler accepts it, and otherwise the compiler's message.
"""

import json
import sys
from ctypes import (
    CDLL,
    CFUNCTYPE,
    POINTER,
    Structure,
    byref,
    c_char_p,
    c_int32,
    c_size_t,
    c_uint32,
    c_void_p,
    c_wchar_p,
    cast,
    string_at,
)
from pathlib import Path
from uuid import UUID

CLSID_DXC_COMPILER = UUID("73e22d93-e6ce-47f3-b5bf-f0664f39c1b0").bytes_le
IID_DXC_COMPILER_3 = UUID("228b4687-5a6a-4730-900c-9702b2203f54").bytes_le
IID_DXC_RESULT = UUID("58346cda-dde7-4497-9461-6f87af5e0659").bytes_le
DXC_FLAGS = [
    "-E",
    "main",
    "-T",
    "cs_6_6",
    "-HV",
    "2018",
    "-no-warnings",
    "-Ges",
    "-enable-16bit-types",
]
D3DCOMPILE_ENABLE_STRICTNESS = 1 << 11
CP_UTF8 = 65001

# The places of methods in their interfaces' tables, after the three of IUnknown.
COMPILER_COMPILE = 3
RESULT_GET_STATUS, RESULT_GET_ERROR_BUFFER = 3, 5
BLOB_GET_BUFFER_POINTER, BLOB_GET_BUFFER_SIZE = 3, 4


class DxcBuffer(Structure):
    _fields_ = (("text", c_char_p), ("size", c_size_t), ("encoding", c_uint32))


def call(instance: c_void_p, method: int, *arguments: object, returns: type = c_int32) -> int:
    """Calls a method of a COM object. Each argument is a pointer, or an integer in a register."""
    table = cast(instance, POINTER(POINTER(c_void_p))).contents
    function = CFUNCTYPE(returns, *[c_void_p] * (1 + len(arguments)))(table[method])
    return int(function(instance, *arguments) or 0)


def check(status: int) -> None:
    if status < 0:
        raise OSError(f"a call into the compiler failed with HRESULT {status & 0xFFFFFFFF:#x}")


def message(blob: c_void_p) -> str:
    start = call(blob, BLOB_GET_BUFFER_POINTER, returns=c_size_t)
    size = call(blob, BLOB_GET_BUFFER_SIZE, returns=c_size_t)
    return string_at(start, size).decode(errors="replace").strip("\0\r\n")


def dxc(library: CDLL, source: bytes) -> str | None:
    compiler, result, errors, status = c_void_p(), c_void_p(), c_void_p(), c_int32()
    check(library.DxcCreateInstance(CLSID_DXC_COMPILER, IID_DXC_COMPILER_3, byref(compiler)))
    buffer = DxcBuffer(source, len(source), CP_UTF8)
    flags = (c_wchar_p * len(DXC_FLAGS))(*DXC_FLAGS)
    arguments = (byref(buffer), flags, len(flags), None, IID_DXC_RESULT, byref(result))
    check(call(compiler, COMPILER_COMPILE, *arguments))
    check(call(result, RESULT_GET_STATUS, byref(status)))
    if status.value >= 0:
        return None
    check(call(result, RESULT_GET_ERROR_BUFFER, byref(errors)))
    return message(errors)


def fxc(library: CDLL, source: bytes) -> str | None:
    code, errors = c_void_p(), c_void_p()
    inputs = (source, c_size_t(len(source)), b"kernel", None, None)
    options = (b"main", b"cs_5_1", D3DCOMPILE_ENABLE_STRICTNESS, 0)
    status = library.D3DCompile(*inputs, *options, byref(code), byref(errors))
    if not errors:
        check(status)
    return message(errors) if status < 0 else None


if __name__ == "__main__":
    compile_one, dll = {"dxc": dxc, "fxc": fxc}[sys.argv[1]], CDLL(sys.argv[2])
    for path in sys.argv[3:]:
        print("compiling", path, file=sys.stderr, flush=True)
        print(json.dumps(compile_one(dll, Path(path).read_bytes())), flush=True)
