"""Turns kernel generators and drivers into machine code, which is kept on disk."""

import hashlib
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from paceline.backends.batch import PAGE_SIZE
from paceline.backends.cpu.disk_cache import DiskCache, digest
from paceline.backends.cpu.isa import Isa, host_features
from paceline.backends.cpu.kernels.emitter import Emitter

logger = logging.getLogger("paceline.kernels")

Generator = Callable[..., None]


def generate(name: str, isa: Isa, generator: Generator, constants: dict[str, Any]) -> str:
    """LLVM's text for a generator whose positional parameters are the kernel's arguments."""
    arity = len(inspect.getfullargspec(generator).args) - 1
    emitter = Emitter(name, isa, arity)
    generator(emitter, *emitter.arguments, **constants)
    return emitter.finish()


def lower_driver(name: str) -> str:
    """LLVM's text for a driver, as `driver_NAME`.

    Numba's own cache is not used: it cannot be told where to go, and fails if it cannot write.
    """
    from paceline.backends.cpu import drivers

    compiled = getattr(drivers, name)()
    module = binding.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = f"driver_{name}"
        elif not value.is_declaration:
            value.linkage = "internal"  # so the optimizer drops Numba's calls into Python
    return str(module)


def assemble(text: str, machine: Any) -> bytes:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def source_version() -> str:
    """Changes whenever this back end's code does."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Compiler:
    """Owns the code of the kernels that it has compiled or loaded."""

    def __init__(self, isa: Isa, cache: DiskCache) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()
        self.isa, self.cache = isa, cache
        cpu = binding.get_host_cpu_name()
        features = ",".join("-+"[on] + name for name, on in sorted(host_features().items()))
        target = binding.Target.from_triple(binding.get_process_triple())
        self.machine = target.create_target_machine(cpu, features, opt=3, jit=True)
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self.machine)
        identity = (isa, cpu, features, llvmlite.__version__, PAGE_SIZE, source_version())
        self.folder = f"kernels/{isa.name}-{digest(identity)}"
        self.addresses: dict[tuple[Any, ...], int] = {}
        self.announced = False

    def address(self, generator: Generator, **constants: Any) -> int:
        key = (generator, *constants.items())
        if key not in self.addresses:
            name = f"{generator.__name__}_{digest(constants)}"
            self.addresses[key] = self._load(
                name, lambda: generate(name, self.isa, generator, constants)
            )
        return self.addresses[key]

    def driver(self, name: str) -> int:
        """The address of a function in `drivers`."""
        if (name,) not in self.addresses:
            self.addresses[name,] = self._load(f"driver_{name}", lambda: lower_driver(name))
        return self.addresses[name,]

    def _load(self, symbol: str, text: Callable[[], str]) -> int:
        code = self.cache.load_checked(f"{self.folder}/{symbol}")
        if code is None:
            self._announce()
            code = assemble(text(), self.machine)
            self.cache.save_checked(f"{self.folder}/{symbol}", code)
        self.engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        return int(self.engine.get_function_address(symbol))

    def _announce(self) -> None:
        if not self.announced:
            logger.info(
                "Compiling %s kernels for this model. Later launches skip this.", self.isa.name
            )
        self.announced = True
