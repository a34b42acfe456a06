"""Vulkan's validation layers, watching Kiln run on lavapipe."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import debian
from .process import Command, ToolError, Variables, run
from .subject import Result, Subject
from .tools import from_conda, installed

# Each run prefills this many tokens and decodes one. The first size takes the GEMM and splits
# attention, and the second takes the batched GEMV.
PROMPT_SIZES = (140, 4)

# These describe changes that the layers make to their own settings.
NOTICES = {"WARNING-Setting-Limit-Adjusted", "WARNING-GPU-Assisted-Validation-Settings"}

COMMON = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LOADER_LAYERS_DISABLE": "~implicit~",
    "VK_LAYER_DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG",
    # Among the information is the list of the validations that are on.
    "VK_LAYER_REPORT_FLAGS": "error,warn,info",
    "VK_LAYER_ENABLE_MESSAGE_LIMIT": "0",
    # A shader in the layers' cache is not validated again, even if it was faulty.
    "VK_LAYER_CHECK_SHADERS_CACHING": "0",
    # As in `scripts/test`: matrices need subgroups of 8, and optimising takes longer than running.
    "LP_NATIVE_VECTOR_WIDTH": "256",
    "GALLIVM_PERF": "nopt",
    # wgpu then passes on the names of kernels and variables.
    "WGPU_DEBUG": "1",
}


@dataclass(frozen=True)
class Setup:
    launcher: Command
    variables: Variables
    # What the output contains only if the validation was really on.
    evidence: tuple[str, ...]


@installed("mesa-lavapipe 26.2.*", "vulkan-validation-layers 1.4.341.*")
def lavapipe(folder: Path, *packages: str) -> None:
    from_conda(folder, "linux-64", *packages)


def check_rules(subject: Subject) -> Iterator[Result]:
    folder = lavapipe()
    variables: Variables = {
        "LD_LIBRARY_PATH": folder / "lib",
        "VK_DRIVER_FILES": folder / "share/vulkan/icd.d/lvp_icd.x86_64.json",
        "VK_LAYER_PATH": folder / "share/vulkan/explicit_layer.d",
        "VK_LAYER_VALIDATE_SYNC": "1",
        # Otherwise a dispatch is not taken to access its buffers.
        "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
    }
    return check(subject, Setup([], variables, ("SYNCHRONIZATION_VALIDATION",)))


def check_races(subject: Subject) -> Iterator[Result]:
    variables: Variables = {
        **gpu_assisted(),
        "VK_DRIVER_FILES": debian.vulkan_driver("lvp"),
        "VK_LAYER_GPUAV_SHARED_MEMORY_DATA_RACE": "1",
        "VK_LAYER_GPUAV_DESCRIPTOR_CHECKS": "0",
    }
    # The layers ignore a setting that they do not know.
    manifest = Path(variables["VK_LAYER_PATH"]) / "VkLayer_khronos_validation.json"
    if "gpuav_shared_memory_data_race" not in manifest.read_text():
        raise ToolError("these validation layers have no setting for races")
    return check(subject, Setup(debian.unstable_loader(), variables, ("GPU-AV",)))


@installed("mesa-vulkan-drivers", "libllvm19", "libxml2")
def older_lavapipe(folder: Path, *packages: str) -> None:
    """Mesa 25.0, which has no cooperative matrices, but can run the layers' bounds checks.

    Mesa 26.2 follows a null pointer in them when no thread of a subgroup is active.
    """
    debian.unpack(folder, ["download", *packages], suite="trixie")


def check_bounds(subject: Subject) -> Iterator[Result]:
    driver = older_lavapipe() / debian.LIBRARIES
    variables: Variables = {
        **gpu_assisted(),
        # This only names the library, so the search path chooses the older one.
        "VK_DRIVER_FILES": debian.vulkan_driver("lvp"),
        "VK_LAYER_GPUAV_SHARED_MEMORY_DATA_RACE": "0",
        "VK_LAYER_GPUAV_DESCRIPTOR_CHECKS": "1",
    }
    # With robust buffer access, a stray access is legal, and the layers let it pass.
    evidence = ("GPU-AV", "without robust buffer access")
    return check(subject, Setup(debian.unstable_loader(driver), variables, evidence))


def gpu_assisted() -> Variables:
    """Returns the settings with which the layers add checks to the kernels' own code."""
    return {
        "VK_LAYER_PATH": debian.unstable() / "usr/share/vulkan/explicit_layer.d",
        "VK_LAYER_GPUAV_ENABLE": "1",
        # `check_rules` covers these.
        "VK_LAYER_VALIDATE_CORE": "0",
        "VK_LAYER_VALIDATE_SYNC": "0",
        # This is for arrays of descriptors, which Kiln does not have.
        "VK_LAYER_GPUAV_POST_PROCESS_DESCRIPTOR_INDEXING": "0",
    }


def check(subject: Subject, setup: Setup) -> Iterator[Result]:
    # In one store, Kiln checks the adapter only once. A new one has no cached pipelines.
    store = subject.new_folder()
    runs = [(features, size) for features in ("all", "none") for size in PROMPT_SIZES]
    for model in subject.models:
        for features, size in runs[:1] if subject.is_quick else runs:
            log = subject.new_folder() / "log"
            log.touch()
            command = [*setup.launcher, subject.kiln, "bench", model, "--device", "gpu"]
            command += ["--gpu-features", features, "-p", str(size), "-n", "1", "-r", "1", "-v"]
            variables = {
                **COMMON,
                **setup.variables,
                "KILN_HOME": store,
                "VK_LAYER_LOG_FILENAME": log,
            }
            try:
                errors = run(command, variables).stderr
            except ToolError as error:
                faults = [str(error)]
            else:
                output = log.read_text(errors="replace") + errors
                if missing := [text for text in setup.evidence if text not in output]:
                    raise ToolError(f"the validation did not start: its output lacks {missing}")
                # Kiln warns when it gives up a tier, whose kernels then go unchecked.
                faults = re.findall(r"^warning: .* without.*", errors, re.MULTILINE)
            faults += findings(log.read_text(errors="replace"))
            yield Result(f"{model.stem}/{features}/prompt of {size}", "\n".join(faults) or None)


def findings(log: str) -> list[str]:
    """Returns the first message for each broken rule and line of WGSL, with a count of its like."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for message in re.split(r"^(?=Validation [\w ]+: \[)", log, flags=re.MULTILINE):
        heading = re.match(r"Validation ([\w ]+): \[ *(\S+)", message)
        if heading and heading[1] != "Information" and heading[2] not in NOTICES:
            line = re.search(r"error occurred at .*\s+(.*)", message)
            alike[heading[2], line[1] if line else ""].append(message.strip())
    return [f"{messages[0]}\n({len(messages)} like this)" for messages in alike.values()]
