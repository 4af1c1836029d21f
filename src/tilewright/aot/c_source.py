"""The C wrapper: for each kernel, a function that checks its arguments, picks a variant and runs that one's plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewright.aot import c_embedding, c_header, c_text
from tilewright.aot.c_formulas import Formulas, c_type
from tilewright.aot.contents import NO_VARIANT, Contents, Kernel, Variant, architectures, describe, sites
from tilewright.cuda import driver
from tilewright.ir.dtypes import DTYPES, INDEX, DType
from tilewright.nvidia.escapes import c_string
from tilewright.runtime import overlaps, plan
from tilewright.runtime.contract import Contract
from tilewright.runtime.plan import Formula, Launch, MapArgument, Signature, Step
from tilewright.runtime.storage import storage_layout

_COUNTER_ALIGNMENT_BYTES = 128


def _block(head: str, lines: Iterable[str], end: str = "") -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}" + end]


class Wrapper:
    """One C file. `needs_libm` says whether its host code does floating-point arithmetic that C has no operator for."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._formulas = contents, Formulas()
        self._archs, self._sites = architectures(contents["choices"]), list(sites(contents))
        self._site_numbers = {id(site.launch): number for number, site in enumerate(self._sites)}
        self._float_symbols: set[str] = set()
        self._functions = [
            text for number, kernel in enumerate(contents["kernels"].values()) for text in self._kernel(number, kernel)
        ]
        self.needs_libm = self._formulas.needs_floats

    def text(self, header: str, embedding: Iterable[str]) -> str:
        """`header` is its path from this file; `embedding` defines the fatbins, or the entries and the handles."""
        contents, name = self._contents, self._contents["name"]
        plans = (v["plan"] for k in contents["kernels"].values() for listed in k["variants"].values() for v in listed)
        tensors = (t for k in contents["kernels"].values() for t in plan.tensors(k["signature"]).values())
        counts = {
            "TW_KERNELS": len(contents["kernels"]),
            "TW_MODULES": len(contents["modules"]),
            "TW_SITES": len(self._sites),
            "TW_SCRATCH": max((len(found["scratch_bytes"]) for found in plans), default=0),
            "TW_RANK": max((len(tensor["shape"]) for tensor in tensors), default=0),
            "TW_COPY_ALIGNMENT": overlaps.COPY_ALIGNMENT_BYTES,
            "TW_TARGETS": c_string(describe(contents["choices"])),
        }
        common = (
            f"const char *{name}_last_error(void) {{ return tw_message; }}\n"
            f"int {name}_load(void) {{ return tw_load_all(); }}\n"
            f"int {name}_variable(const char *name, void **address, size_t *size_bytes) {{\n"
            "    return tw_get_variable(name, address, size_bytes);\n}"
        )
        support = [f"{contents['mode']}_mode.c", "overlaps.c", "calls.c", "integers.c", *["floats.c"] * self.needs_libm]
        return c_text.joined(
            (
                f'{c_text.MARK}\n#include "{header}"',
                "\n".join(f"#define {macro} {value}" for macro, value in counts.items()),
                c_text.fixed("driver.c"),
                *embedding,
                "/* ---- This bundle's tables */",
                *self._tables(),
                *map(c_text.fixed, support),
                "/* ---- This bundle's functions */",
                *self._functions,
                common,
            )
        )

    def _tables(self) -> Iterator[str]:
        contents, is_registered = self._contents, self._contents["mode"] == "runtime"
        modules, kernels = list(contents["modules"]), list(contents["kernels"])

        def symbol(name: str, module: str, key: str) -> str:
            return f"{{{c_string(name)}, {modules.index(module)}, {f'&{key}' if is_registered else 'NULL'}}}"

        images = (f"&{c_embedding.handle(module)}" if is_registered else f"tw_fatbin_{module}" for module in modules)
        yield c_text.table("static const void *const tw_modules[]", (*images, "NULL"))
        yield c_text.table("static const char *const tw_kernels[]", (*map(c_string, kernels), "NULL"))
        choices = (f"{{{self._archs.index(c['arch'])}, {c['lowest']}, {c['highest']}}}" for c in contents["choices"])
        yield c_text.table("static const tw_choice tw_choices[]", (*choices, "{0, 0, 0}"))
        rows = []
        for number, (kernel, arch, _, step) in enumerate(self._sites):
            config = driver.launch_config((1,), (step["threads"],), step["shared_bytes"], **plan.attributes(step))
            if attributes := config.attributes[: config.attribute_count] if config.attribute_count else []:
                listed = (f"{{{item.id}, 0, {{{', '.join(map(str, item.value[:3]))}}}}}" for item in attributes)
                yield c_text.table(f"static const tw_attribute tw_attributes_{number}[]", listed)
            fields = (
                symbol(step["function"], contents["kernels"][kernel]["module"], step["function"]),
                *(kernels.index(kernel), self._archs.index(arch), step["threads"], step["shared_bytes"]),
                *(int(step["cooperative"]), int(step.get("ordinary_in_graphs", False))),
                *(len(attributes), f"tw_attributes_{number}" if attributes else "NULL"),
            )
            rows.append(f"{{{', '.join(map(str, fields))}}}")
        yield c_text.table("static const tw_site tw_sites[]", (*rows, "{.kernel = -1}"))
        rows = [
            f"{{{symbol(v['name'], module, key)}, {c_string(name)}, {v['size_bytes']}, {int(v['kind'] == 'managed')}}}"
            for module, name, key, v in c_header.variables(contents)
        ]
        yield c_text.table("static const tw_variable tw_variables[]", (*rows, "{.public_name = NULL}"))

    def _kernel(self, number: int, kernel: Kernel) -> Iterator[str]:
        signature = kernel["signature"]
        name, parameters = signature["name"], c_header.parameters(signature)
        scalars = {f"p{at}": DTYPES[p["dtype"]] for at, p in enumerate(signature["params"]) if p["kind"] == "scalar"}
        floats = {symbol for symbol, dtype in scalars.items() if dtype.is_float}
        members = "".join(f"{'double' if p.symbol in floats else 'tw_int'} {p.symbol}; " for p in parameters)
        yield f"typedef struct {{ {members or 'char none; '}}} tw_arguments_{name};"

        def value(parameter: c_header.Parameter) -> str:
            if parameter.c_type.endswith("*"):
                return f"(uintptr_t){parameter.symbol}"
            dtype = scalars.get(parameter.symbol, INDEX)
            is_exact = dtype.is_integer or dtype == "float32"
            return parameter.symbol if is_exact else self._formulas.held(parameter.symbol, dtype)

        body = [
            f"tw_arguments_{name} arguments = {{{', '.join(map(value, parameters)) or 0}}}, *a = &arguments;",
            f"tw_call state = {{.name = {c_string(name)}, .stream = stream}}, *call = &state;",
            *self._checks(signature),
            f"TW_TRY(tw_begin(call, {number}));",
        ]
        for arch, variants in kernel["variants"].items():
            for position, variant in enumerate(variants):
                function = f"tw_plan_{name}_{arch}_{position}"
                self._float_symbols = set(floats)
                opening = [f"const tw_arguments_{name} *a = arguments;", "(void)a, (void)call;"]
                lines = (*opening, *self._plan(variant["plan"]), "return TILEWRIGHT_SUCCESS;")
                yield "\n".join(_block(f"static int {function}(tw_call *call, const void *arguments)", lines))
                tests = " && ".join((f"call->arch == {self._archs.index(arch)}", *self._guards(variant)))
                body += [f"if ({tests})", f"    return tw_run(call, {function}, a);"]
        body.append(f"return tw_refuse(call, {c_string(NO_VARIANT)});")
        declared = ", ".join(("void *stream", *(parameter.declared(parameter.symbol) for parameter in parameters)))
        yield "\n".join(_block(f"int {self._contents['name']}_{name}({declared})", body))

    def _checks(self, signature: Signature) -> Iterator[str]:
        touched = [position for position, tensor in plan.tensors(signature).items() if tensor["touched"]]
        for rule in Contract(signature, touched, "addresses").rules:
            pattern = f"%s: {rule.complaint}".replace("{}", "%lld").replace("{:#x}", "%#llx")
            shown = "".join(f", (long long){self._formulas.text(value)}" for value in rule.shown)
            yield f"if (!{self._formulas.text(rule.holds)})"
            yield f"    return tw_fail(TILEWRIGHT_ERROR_ARGUMENT, {c_string(pattern)}, call->name{shown});"
        if pairs := overlaps.pairs(signature, touched):
            yield from _block("tw_tensor tensors[] =", (self._tensor(signature, position) for position in touched), ";")
            yield f"call->tensors = tensors, call->tensor_count = {len(touched)};"
        for pair in pairs:
            written, other = map(touched.index, pair[:2])
            yield f"if (tw_clash(&tensors[{written}], &tensors[{other}], {int(pair.in_place)}))"
            yield f"    return tw_refuse(call, {c_string(overlaps.complaint(signature, pair))});"

    def _tensor(self, signature: Signature, position: int) -> str:
        tensor = plan.tensors(signature)[position]
        numbers = f"{int(tensor['written'])}, {DTYPES[tensor['dtype']].bytes}, {len(tensor['shape'])}"
        shape, strides = (", ".join(map(self._formulas.text, part)) or 0 for part in storage_layout(tensor))
        return f"{{&a->p{position}, {numbers}, {{{shape}}}, {{{strides}}}, 0, 0}},"

    @staticmethod
    def _guards(variant: Variant) -> Iterator[str]:
        if variant["aligned"]:
            yield f"({' | '.join(f'a->p{at}' for at in variant['aligned'])}) % {plan.ALIGNMENT_BYTES} == 0"
        for number, by in enumerate(variant["divisors"]):
            yield from [f"a->n{number} > 0"] * (by > 0) + [f"a->n{number} % {by} == 0"] * (by > 1)

    def _plan(self, variant: plan.Plan) -> Iterator[str]:
        places, offset = self._formulas.places, 0
        for number, size in enumerate(variant["scratch_bytes"]):
            places[f"w{number}"] = f"(tw_int)call->scratch[{number}]"
            yield f"TW_TRY(tw_scratch(call, {number}, {self._formulas.text(size)}));"
        for number, size_bytes in enumerate(variant["counter_bytes"]):
            places[f"c{number}"] = f"((tw_int)call->counters + {offset})"
            offset += size_bytes + -size_bytes % _COUNTER_ALIGNMENT_BYTES
        if offset:
            yield "static char owner;"
            yield f"TW_TRY(tw_take_counters(call, &owner, {offset}));"
        yield from self._steps(variant["steps"])

    def _type_of(self, formula: Formula) -> DType:
        if isinstance(formula, list):
            return DTYPES[formula[1]]
        return DTYPES["float64"] if isinstance(formula, float) or formula in self._float_symbols else INDEX

    def _steps(self, steps: list[Step]) -> Iterator[str]:
        text = self._formulas.text
        for step in steps:
            if step["kind"] == "launch":
                yield from self._launch(step)
            elif step["kind"] == "define":
                if (dtype := self._type_of(step["value"])).is_float:
                    self._float_symbols.add(step["symbol"])
                yield f"__attribute__((unused)) const {c_type(dtype)} {step['symbol']} = {text(step['value'])};"
            elif step["kind"] == "repeat":
                index = step["symbol"]
                head = f"for (tw_int {index} = 0; {index} < {text(step['extent'])}; {index}++)"
                yield from _block(head, self._steps(step["body"]))
            elif step["kind"] == "branch":
                yield from _block(f"if ({text(step['condition'])})", self._steps(step["then"]))
                yield from _block("else", self._steps(step["otherwise"])) if step["otherwise"] else ()
            else:
                message = c_string(f"assertion failed: {step['message']}".removesuffix(": "))
                yield f"if (!{text(step['condition'])}) return tw_refuse(call, {message});"

    def _launch(self, step: Launch) -> Iterator[str]:
        grid = ", ".join(map(self._formulas.text, (*step["grid"], 1, 1, 1)[:3]))
        yield f"TW_TRY(tw_plan_launch(call, {self._site_numbers[id(step)]}, {grid}));"
        body = []
        for number, argument in enumerate(step["arguments"]):
            value = self._formulas.text(argument["symbol"])
            if argument["kind"] == "map":
                address = f"(uint64_t){value} + {argument['offset_bytes']}"
                body += [f"tw_map x{number};", f"TW_TRY(tw_encode(&x{number}, {address}, &{self._shape(argument)}));"]
            else:
                dtype = DTYPES[argument["dtype"]] if argument["kind"] == "value" else INDEX
                body.append(f"uint64_t x{number} = {self._formulas.bits(value, dtype)};")
        if "needed_shared_bytes" in step:
            body.append(f"call->shared_bytes = (uint32_t){self._formulas.text(step['needed_shared_bytes'])};")
        pointers = ", ".join(f"&x{number}" for number in range(len(step["arguments"])))
        body.append(f"TW_TRY(tw_launch(call, {f'(void *[]){{{pointers}}}' if pointers else 'NULL'}));")
        yield from _block("if (call->due_site >= 0)", body)

    def _shape(self, argument: MapArgument) -> str:
        def listed(entries: Iterable[Formula], cast: str = "(uint64_t)") -> str:
            return f"{{{', '.join(cast + self._formulas.text(entry) for entry in entries) or 0}}}"

        dtype = argument["dtype"] if DTYPES[argument["dtype"]].bits >= 8 else "uint8"
        swizzle = max(argument["swizzle_bytes"].bit_length() - 5, 0)
        numbers = ", ".join(map(str, (*driver.TENSOR_MAP_TYPES[dtype], len(argument["box"]), swizzle)))
        arrays = listed(argument["box"], ""), listed(argument["extents"]), listed(argument["strides_bytes"])
        return f"(tw_map_shape){{{numbers}, {', '.join(arrays)}}}"
