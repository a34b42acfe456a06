"""Mesa's compilers for real GPUs. Its drm-shim stands in for the hardware, so nothing executes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from . import debian
from .process import ToolError, Variables, run
from .subject import Result, Subject, Target
from .tools import HERE


@dataclass(frozen=True)
class Driver:
    """A Vulkan driver, and its names for the statistics that are printed."""

    name: str
    shim: str
    figures: tuple[str, ...]
    # All of these have to be zero. Scratch memory also holds arrays that are indexed at run time.
    spills: tuple[str, ...]


RADV = Driver(
    "radeon",
    "amdgpu",
    figures=("VGPRs", "Subgroups per SIMD", "Instructions"),
    spills=("Spilled VGPRs", "Scratch size"),
)
NVK = Driver(
    "nouveau",
    "nouveau",
    figures=("Number of GPRs", "Max warps/SM", "Instruction count"),
    spills=("Spills to memory", "SLM size"),
)
# Its registers are vectors of four, and STP is its store to private memory.
TURNIP = Driver(
    "freedreno",
    "freedreno",
    figures=("Registers used", "Max Waves Per Core", "Instruction Count"),
    spills=("STP Count",),
)
# Its registers have 16 bits, and it gives occupancy in threads.
HONEYKRISP = Driver(
    "asahi", "asahi", figures=("GPRs", "Threads", "Instructions"), spills=("Spills", "Scratch")
)


@dataclass(frozen=True)
class Card:
    driver: Driver
    # These tell the shim which GPU to be.
    variables: Variables
    target: Target


CARDS = {
    "rdna3": Card(RADV, {"AMDGPU_GPU_ID": "navi31"}, Target("discrete", "all")),
    "rdna4": Card(RADV, {"AMDGPU_GPU_ID": "gfx1201"}, Target("discrete", "all")),
    "ada": Card(NVK, {"NOUVEAU_CHIPSET": "192"}, Target("discrete", "all")),
    "adreno": Card(TURNIP, {"FD_GPU_ID": "750"}, Target("integrated", "subgroups,f16,int8")),
    # Metal has cooperative matrices, but this driver does not.
    "m1": Card(HONEYKRISP, {}, Target("apple", "subgroups,f16")),
}


def check(card: Card, subject: Subject) -> Iterator[Result]:
    driver, libraries = card.driver, debian.unstable() / debian.LIBRARIES
    program = subject.new_folder() / "statistics"
    # The loader's own dependencies are newer than the system's, and are only found at run time.
    linking = (libraries / "libvulkan.so", "-Wl,--allow-shlib-undefined")
    debian.compile_c(HERE / "statistics.c", program, *linking)
    shim = libraries / f"lib{driver.shim}_noop_drm_shim.so"
    command = [*debian.unstable_loader(), "--preload", shim, program]
    variables = {
        **card.variables,
        "VK_DRIVER_FILES": debian.vulkan_driver(driver.name),
        "VK_LOADER_LAYERS_DISABLE": "~all~",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    for kernel in subject.kernels([card.target]):
        bindings = 1 + max(map(int, re.findall(r"@binding\((\d+)\)", kernel.path.read_text())))
        spirv = subject.translate(kernel, "spirv")
        try:
            output = run([*command, spirv, str(bindings)], variables).stdout
        except ToolError as error:
            yield Result(kernel.name, str(error))
            continue
        values = {name: int(value) for name, value in re.findall(r"(.+)=(\d+)", output)}
        if missing := {*driver.figures, *driver.spills} - values.keys():
            raise ToolError(f"the driver does not report {', '.join(sorted(missing))}")
        figures = "  ".join(f"{name} {values[name]:<5}" for name in driver.figures)
        spills = ", ".join(f"{name} {values[name]}" for name in driver.spills if values[name])
        yield Result(kernel.name, spills or None, figures)
