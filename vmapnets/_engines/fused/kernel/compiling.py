"""Defines the decorators of the kernel's functions, and turns a function into machine code.

Numba optimises each function, and makes machine code of it, together with all that it calls. In a
call tree as deep as the kernel's the innermost functions would be compiled six times over. Here
Numba only translates and links, and `object_code` optimises the result once.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import codegen, compiler, registry, types
from numba.core.typing import Signature


class _WithoutEnvironments:
    """Wraps a code generator that has no machine code in which to set a function's environment."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def set_env(self, name: str, environment: object) -> None:
        pass


class _LinkOnlyLibrary(codegen.JITCodeLibrary):
    @property
    def codegen(self) -> _WithoutEnvironments:
        return _WithoutEnvironments(self._codegen)

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            if not function.is_declaration and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
                if function.linkage != "internal":  # Those of `products.py` get aligned loops.
                    function.attributes.add("optsize")
        super().add_ir_module(module)

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _LinkOnlyCompiler(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__name__)
        return super().compile_extra(function)


class _Inner(registry.CPUDispatcher):
    """Compiles a function once, where Numba would compile it for each constant that is passed.

    LLVM makes use of the constant anyway where the function is inlined.
    """

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


_OPTIONS: dict[str, Any] = {
    "_nrt": False,  # The kernel allocates nothing, so it needs no reference counts.
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "no_rewrites": True,
    "nopython": True,
}


def _inner(**options: bool) -> Callable[[Callable[..., Any]], Any]:
    return lambda function: _Inner(function, {}, _OPTIONS | options, _LinkOnlyCompiler)


step: Any = _inner(forceinline=False)  # for a function that is called, and never inlined
inline: Any = _inner(forceinline=True)
# This makes a function from LLVM instructions. Its callers leave out the first argument.
intrinsic: Any = numba.extending.intrinsic
# This lets the kernel call a plain Python function, which Python can still call too.
shared: Any = numba.extending.register_jitable(
    **_OPTIONS, forceinline=True, pipeline_class=_LinkOnlyCompiler
)


def object_code(function: Any, signature: Signature, symbol: str) -> bytes:
    """Compile a `step` and all that it calls into an object file, which exports only `symbol`."""
    function.compile(signature)
    result = function.overloads[signature.args]
    module = result.library._final_module.clone()
    for value in (*module.functions, *module.global_variables):
        if value.name == result.fndesc.llvm_func_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    machine = result.target_context.codegen()._tm
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    # The loops are short and vectorised already, so these would only cost time.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = binding.create_pass_builder(machine, tuning)
    # Inlining first lets the usual passes carry constants into the functions that are not inlined.
    first = binding.create_new_module_pass_manager()
    first.add_always_inliner_pass()
    first.add_sroa_pass()
    first.add_instruction_combine_pass()
    first.run(module, builder)
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)
