"""Compares our declaration of Paddle's NCCL class with the header in each given Paddle folder.

The link allows undefined symbols, and no CPU wheel defines these, so a wrong declaration would show
only on a GPU; a wrong return type or base class, not even there. One probe is compiled against
each declaration, and the two must print the same. It needs neither CUDA nor NCCL.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

OURS = Path(__file__).parents[1] / "custom_ops/comm/paddle_contexts.h"
THEIRS = "paddle/phi/core/distributed/nccl_comm_context.h"

# For the headers that would bring in Paddle's library, the toolkit or NCCL. Their types are public.
STUBS = {
    "paddle/phi/core/distributed/comm_context_manager.h": """
        #include "paddle/phi/core/distributed/comm_context.h"
    """,
    "paddle/phi/backends/gpu/gpu_context.h": """
        #include <cstdint>
        #include <memory>
        namespace phi { class GPUContext {}; }
    """,
    "paddle/phi/backends/gpu/gpu_decls.h": """
        namespace phi {
        using gpuStream_t = struct ::CUstream_st*;
        using gpuEvent_t = struct ::CUevent_st*;
        }
    """,
    "paddle/phi/backends/dynload/nccl.h": """
        typedef struct ncclComm* ncclComm_t;
        typedef struct { char internal[128]; } ncclUniqueId;
        typedef enum { ncclSum = 0, ncclProd, ncclMax, ncclMin } ncclRedOp_t;
    """,
    "paddle/phi/core/distributed/nccl_config.h": """
        namespace phi::distributed { class NCCLConfig; }
    """,
}

PROBE = """
#include <cxxabi.h>
#include <cstdint>
#include <iostream>
#include <typeinfo>

struct CUstream_st;
struct CUevent_st;
namespace phi { class DenseTensor; }
#include HEADER

using phi::distributed::CommContext;
using phi::distributed::NCCLCommContext;

// Its mangled name holds the method's own, and the return type, which a symbol leaves out.
template <typename Method> struct Type {};

template <typename Method>
void Print(const char* name) {
  const char* mangled = typeid(Type<Method>).name();
  std::cout << name << ": " << abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr) << '\\n';
}
#define PRINT(method) Print<decltype(&NCCLCommContext::method)>(#method);

int main() {
  alignas(NCCLCommContext) static char storage[sizeof(NCCLCommContext)];
  CommContext* base = reinterpret_cast<NCCLCommContext*>(storage);
  std::cout << "offset of CommContext: " << reinterpret_cast<char*>(base) - storage << '\\n';
  std::cout << "ncclSum: " << ncclSum << '\\n';
  METHODS
}
"""


def differences(paddle: Path, ours: Path = OURS) -> list[str]:
    """Describe each way in which the header `ours` departs from Paddle's."""
    methods = declared_methods(ours)
    try:
        declared, real = (probe(paddle, header, methods) for header in (str(ours), THEIRS))
    except subprocess.CalledProcessError as error:
        return [f"the probe failed:\n{error.stderr}"]
    return [
        f"we declare {a}\nPaddle has {b}" for a, b in zip(declared, real, strict=True) if a != b
    ]


def declared_methods(header: Path) -> list[str]:
    """Return the names of those that it gives the class."""
    code = re.sub(r"//.*", "", header.read_text("utf-8"))
    body = re.search(r"class NCCLCommContext\b[^;]*?\{(.*?)\n\};", code, re.S)
    if body is None or not (methods := re.findall(r"(\w+)\(", body[1])):
        raise SystemExit(f"{header} declares no method of NCCLCommContext")
    return methods


def probe(paddle: Path, header: str, methods: list[str]) -> list[str]:
    """Return what the probe prints when it is compiled against `header`."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (STUBS | {"probe.cc": PROBE}).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(f"{'#pragma once' * name.endswith('.h')}\n{text}")
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-I.", f"-I{paddle}/include"]
        prints = " ".join(f"PRINT({method})" for method in methods)
        run(folder, *compiler, f'-DHEADER="{header}"', f"-DMETHODS={prints}", "probe.cc")
        return run(folder, "./a.out").splitlines()


def run(folder: str, *command: str) -> str:
    """Return its output."""
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def main(*folders: str) -> None:
    """Exit with a report unless all agree."""
    if not folders:
        raise SystemExit("name at least one `paddle` package folder")
    for folder in folders:
        if found := differences(Path(folder).resolve()):
            raise SystemExit("\n".join([f"{OURS} does not match {folder}:", *found]))


if __name__ == "__main__":
    main(*sys.argv[1:])
