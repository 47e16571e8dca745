"""Generates programs in the language of `tvm_bridge.kernel`, with arguments for them.

Floats are small multiples of a quarter, so that sums and products are exact and no comparison
depends on rounding. Most programs stay in bounds; some do not, or divide by zero.
"""

import random

import numpy as np

PARAMETERS = "a, v, k, out, row, counts, n, s"
_HINTS = (
    *[{}] * 5,
    {"tile": (8,)},
    {"tile": (3, 32), "per_thread": (3, 1)},
    {"per_thread": (2, 2)},
    {"vectorize": False},
    {"fuse": False},
)


_RELATIONS = "<", "<=", ">", ">="


class Generator:
    SIZES = (1, 3, 9, 18), (2, 5, 16, 37)

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = iter(f"t{number}" for number in range(1000))
        # The loop variables in scope, each with the size that it stays below, and other locals.
        self.loops, self.ints, self.floats = {}, [], []
        self.hints = self.random.choice(_HINTS)
        # Plain indices keep loops independent, and so reach the tiled and vectorised code.
        self.oddness = self.random.choice((0, 0, 1))
        lines = ["H, W = out.shape"]
        for _ in range(self.random.randint(1, 3)):
            lines += self.pick((8, self.nest), (1, self.declaration), (1, self.statement))()
        lines += ["row[0] += 1"] * all("] " not in x.partition("=")[0] for x in lines)
        self.text = "\n    ".join([f"def f({PARAMETERS}):", *lines]) + "\n"

    def pick(self, *options):
        weights, values = zip(*options, strict=True)
        return self.random.choices(values, weights)[0]

    def arguments(self):
        height, width = (self.random.choice(x) for x in self.SIZES)
        random = np.random.default_rng(self.random.randrange(2**32))

        def floats(*shape):
            return random.integers(-8, 9, shape) / 4

        indices = random.integers(-min(height, width), min(height, width), width)
        return (
            *(floats(height + 2, width + 2), floats(width + 2), indices),
            *(floats(height, width), floats(max(height, width)), random.integers(-9, 9, width)),
            *(self.random.choice((1, 2, 3, 3, -2)), self.random.choice((0.5, -1.25))),
        )

    def nest(self):
        sizes = self.pick((5, "HW"), (2, "W"), (1, "H"), (1, "WH"))
        return self.loop(sizes)

    def loop(self, sizes):
        name, size = next(self.names), sizes[0]
        outer = [x for x, limit in self.loops.items() if limit == size]
        bounds = self.pick(
            (12, size),
            (2, f"1, {size} - 1"),
            (1, f"{size} - 1, -1, -1"),
            (1, f"0, {size}, 2"),
            (1, f"{size} - 1, 0, -3"),
            (1, f"0, {size}, n"),
            (3 * bool(outer), f"{outer and outer[-1]} + 1, {size}"),
            (0.5, f"min(abs(k[0]), {size})"),
        )
        bounds = self.random.choice(("3", "n", "2")) if size == "3" else bounds
        scope = dict(self.loops), list(self.ints), list(self.floats)
        self.loops[name] = size
        body = self.declaration() if sizes[1:] and self.random.random() < 0.25 else []
        body += self.loop(sizes[1:]) if sizes[1:] else self.block()
        self.loops, self.ints, self.floats = scope
        return [f"for {name} in range({bounds}):", *indented(body)]

    def block(self):
        scope = list(self.ints), list(self.floats)
        lines = self.declaration() if self.random.random() < 0.4 else []
        for _ in range(self.pick((3, 1), (1, 2))):
            lines += self.statement()
        self.ints, self.floats = scope
        return lines

    def declaration(self):
        name, is_int = next(self.names), self.random.random() < 0.3
        line = f"{name} = {self.integer(2) if is_int else self.number(1)}"
        (self.ints if is_int else self.floats).append(name)
        return [line]

    def statement(self):
        has_room = len(self.loops) < 3
        return self.pick(
            (8, self.store),
            (1.5, self.branch),
            (2 * has_room, lambda: self.loop(self.pick((3, "3"), (1, "W")))),
            (2 * bool(self.floats), self.update),
            (0.5 * bool(self.ints), lambda: [f"{self.ints[-1]} = {self.integer(2)} % 7"]),
        )()

    def update(self):
        name = self.random.choice(self.floats)
        return [
            f"{name} += {self.bounded()}",
            f"out[{self.index('H')}, {self.index('W')}] = {name}",
        ]

    def branch(self):
        lines = [f"if {self.condition(2)}:", *indented(self.block())]
        return lines + (["else:", *indented(self.block())] if self.random.random() < 0.4 else [])

    def store(self):
        has_rows = "H" in self.loops.values()
        target, value = self.pick(
            (6 * has_rows + 1, (f"out[{self.index('H')}, {self.index('W')}]", self.bounded())),
            (
                0.5 + self.oddness + 4 * (not has_rows),
                (f"row[{self.index(self.random.choice('HW'))}]", self.bounded()),
            ),
            (0.5 + (not has_rows), (f"counts[{self.index('W')}]", f"{self.integer(2)} % 11")),
        )
        return [f"{target} {self.random.choice(('=', '=', '+=', '-='))} {value}"]

    def index(self, size, slack=0):
        """Usually below `size` plus `slack`."""
        own = [name for name, limit in self.loops.items() if limit == size]
        small = [name for name, limit in self.loops.items() if limit == "3"]
        if not own:
            return self.random.choice(("0", "-1", f"{size} // 2"))
        name = self.random.choice(own)
        return self.pick(
            (24, name),
            (8 * bool(slack), f"{name} + {self.random.randint(1, 2)}"),
            (30 * bool(slack and small), f"{name} + {small and small[-1]}"),
            (self.oddness, f"{name} - 1"),
            (self.oddness, f"{size} - 1 - {name}"),
            (self.oddness, f"{name} // 2"),
            (self.oddness, f"({name} + n) % {size}"),
            (self.oddness, f"min({name} + 1, {size} - 1)"),
            (self.oddness, f"k[{name} % W]"),
            (self.oddness / 5, f"{name} + n"),
        )

    def bounded(self):
        """Small and exact, however often it is fed back."""
        value = self.number(2)
        is_fed_back = any(word in value for word in ("out[", "row[", *self.floats))
        return f"math.floor(max(min({value}, 9), -9) * 4) / 4" if is_fed_back else value

    def number(self, depth):
        if not depth:
            return self.pick(
                (6, lambda: f"a[{self.index('H', 2)}, {self.index('W', 2)}]"),
                (2, lambda: f"v[{self.index('W', 2)}]"),
                (1.5, lambda: f"out[{self.index('H')}, {self.index('W')}]"),
                (0.5, lambda: f"row[{self.index('W')}]"),
                (2, lambda: self.random.choice(("s", "0.75", "-2.0", *self.floats))),
                (1, lambda: f"({self.integer(1)} / 4)"),
                (1, self.padded),
            )()
        x, y = self.number(depth - 1), self.number(self.random.randrange(depth))
        return self.pick(
            (6, f"({x} {self.random.choice('+-*')} {y})"),
            (2, f"{self.random.choice(('min', 'max'))}({x}, {y})"),
            (1, f"abs(-{x})"),
            (1, f"({x} {self.random.choice(('//', '%'))} {self.random.choice((0.75, -1.5))})"),
            (1, f"({x} if {self.condition(0)} else {y})"),
            (0.5, f"({x} {self.random.choice(('and', 'or'))} {y})"),
            (0.5, f"math.copysign({x} ** 2, 0.125 + {y})"),
        )

    def padded(self):
        index = f"{self.index('W')} + {self.random.choice((-3, 3, 'n'))}"
        return f"(v[{index}] if 0 <= {index} < len(v) else 0.0)"

    def integer(self, depth):
        if not depth:
            names = ("n", "W", "3", "-5", *self.loops, *self.loops, *self.ints)
            return self.pick((5, self.random.choice(names)), (1, f"k[{self.index('W')}]"))
        x, y = self.integer(depth - 1), self.integer(0)
        return self.pick(
            (5, f"({x} {self.random.choice('+-*')} {y})"),
            (3, f"({x} {self.random.choice(('//', '%'))} {self.random.choice((3, -4, 'n'))})"),
            (0.2, f"({x} // {y})"),
            (1, f"{self.random.choice(('min', 'max'))}({x}, {y})"),
            (1, f"({x} {self.random.choice('&|^')} {y})"),
            (0.5, f"({x} {self.random.choice(('<<', '>>', '**'))} abs(n))"),
            (0.5, f"{self.random.choice(('int', 'round', 'math.ceil'))}({self.number(0)})"),
        )

    def condition(self, depth):
        if depth and self.random.random() < 0.4:
            word = self.random.choice(("and", "or", "and not"))
            return f"({self.condition(depth - 1)} {word} {self.condition(0)})"
        operand = self.pick((1, self.integer), (1, self.number))
        relation = self.random.choice((*_RELATIONS, "==", "!="))
        return f"{operand(self.random.randint(0, 1))} {relation} {operand(0)}"


class ControlGenerator(Generator):
    """Adds `while`, `break`, `continue`, `return`, a loop's `else`, and calls of functions."""

    def __init__(self, seed):
        self.functions, self.depth, self.in_function = {}, 0, False
        super().__init__(seed)
        # Every program stores something, even if its loops hold only jumps.
        self.text = "".join(self.functions.values()) + self.text + "    row[-1] += 1\n"

    def loop(self, sizes):
        self.depth += 1
        lines = super().loop(sizes)
        self.depth -= 1
        return lines + self.orelse()

    def orelse(self):
        return ["else:", *indented(self.block())] if self.random.random() < 0.15 else []

    def statement(self):
        has_room = self.depth < 3
        return self.pick(
            (6, super().statement),
            (2, self.jump),
            (has_room, self.repeat),
            (has_room, self.search),
        )()

    def jump(self):
        # Most are in the innermost loops, so that the outer ones stay parallel.
        word = self.pick(
            (4 * bool(self.depth), "continue"),
            (3 * max(self.depth - 0.8, 0), "break"),
            (0.3, "return"),
        )
        lines = [*(self.store() if self.random.random() < 0.4 else []), word]
        for _ in range(self.pick((3, 1), (1, 2))):
            lines = [f"if {self.condition(1)}:", *indented(lines)]
        return lines

    def repeat(self):
        name, is_endless = next(self.names), self.random.random() < 0.3
        test = f"{name} < 3 and {self.condition(0)}"
        head = [f"if not ({test}):", "    break"] * is_endless
        self.depth += 1
        body = indented([*head, f"{name} += 1", *self.block()])
        self.depth -= 1
        loop = [f"{name} = 0", f"while {is_endless or test}:", *body, *self.orelse()]
        return [*loop, f"counts[{self.index('W')}] += {name}"] if self.oddness else loop

    def search(self):
        """Its result has no value before the loop."""
        name, found = next(self.names), next(self.names)
        return [
            f"for {name} in range(W):",
            f"    if v[{name}] > {self.number(0)}:",
            f"        {found} = {self.random.choice((name, f'v[{name}]'))}",
            "        break",
            "else:",
            f"    {found} = -1",
            f"out[{self.index('H')}, {self.index('W')}] = {found}",
        ]

    def number(self, depth):
        if self.in_function and not depth:
            return self.random.choice(("x", "x", "y", "0.75", "(m / 4)"))
        if not depth or self.random.random() > 0.15:
            return super().number(depth)
        rest = self.pick((1, ""), (1, f", {self.number(0)}"), (1, f", m={self.integer(0)}"))
        return f"{self.function()}({self.number(depth - 1)}{rest})"

    def integer(self, depth):
        if self.in_function and not depth:
            return self.random.choice(("m", "m", "3", "-5"))
        return super().integer(depth) if not self.in_function else f"(7 // m + {self.integer(0)})"

    def function(self):
        """The name of one that is finished, so none is recursive."""
        if self.functions and (len(self.functions) > 2 or self.random.random() < 0.5):
            return self.random.choice(list(self.functions))
        was_in_function, self.in_function = self.in_function, True

        def leave():
            return [f"if {self.condition(0)}:", f"    return {self.number(1)}"]

        def count():
            return ["for j in range(m % 4):", *indented(["x += j / 4", *leave()])]

        def reduce():
            return ["while abs(x) > 2:", *indented(["x = x // 2", *leave()])]

        steps = self.random.choices((leave, count, reduce), k=self.random.randint(0, 2))
        body = [*(line for step in steps for line in step()), f"return {self.number(1)}"]
        name, self.in_function = f"g{next(self.names)}", was_in_function
        self.functions[name] = "\n    ".join([f"def {name}(x, y=0.5, *, m=2):", *body]) + "\n"
        return name


class ReductionGenerator(Generator):
    """Loops that add to locals and scatter, over rows long enough to be shared among threads."""

    SIZES = (1, 3, 9, 40), (5, 70, 300, 1100)
    totals = ()

    def __init__(self, seed):
        super().__init__(seed)
        self.is_narrow = self.random.random() < 0.5

    def arguments(self):
        *tensors, n, s = super().arguments()
        if self.is_narrow:
            tensors = [x.astype(f"{x.dtype.kind}4") for x in tensors]
        return *tensors, n, s

    def nest(self):
        """Alone, or within code that the host or one block runs in order."""
        name = next(self.names)
        start = self.pick(
            (6, []),
            (2, [f"for {name} in range(n):"]),
            (1, [f"if {self.random.choice(('n > 1', 'v[0] > -1', 'out[0, 0] < 1'))}:"]),
            (1, [f"{name} = k[0] % 3", f"while {name}:", f"    {name} -= 1"]),
        )
        return [*start, *indented(self.rows())] if start else self.rows()

    def rows(self):
        if self.random.random() < 0.5:
            return self.passes(self.pick((2, "W"), (2, "HW"), (1, "WH")))
        outer, inner = self.pick((3, "HW"), (1, "WH"))
        name = next(self.names)
        self.loops[name] = outer
        body = self.passes(inner)
        del self.loops[name]
        return [f"for {name} in range({outer}):", *indented(body)]

    def passes(self, sizes):
        """Each may use the results of those before it."""
        lines, scope = [], (list(self.ints), list(self.floats))
        for _ in range(self.pick((2, 1), (2, 2), (1, 3))):
            self.totals = [self.total() for _ in range(self.pick((1, 0), (4, 1), (2, 2)))]
            lines += [*(start for start, _, _ in self.totals), *self.loop(sizes)]
            self.floats += [name for _, _, names in self.totals for name in names]
        for name in self.floats[len(scope[1]) :]:
            own = [x for x, limit in self.loops.items() if limit in "HW"]
            lines.append(f"row[{self.random.choice([*own * 9, *'012'])}] += {name}")
        self.ints, self.floats, self.totals = *scope, ()
        return lines

    def total(self):
        """Its first assignment, a maker of its updates, and its names."""
        x, where = next(self.names), next(self.names)
        start, relation = (self.random.choice(x) for x in (("0.0", "v[0]", "1.5"), _RELATIONS))
        extreme = self.random.choice(("min", "max"))

        def term():
            return f"math.floor(max(min({self.number(1)}, 9), -9) * 4) / 4"

        def choose():
            value, index = next(self.names), self.random.choice(list(self.loops))
            chosen = f"{x}, {where} = {value}, {index}", f"{x} = {value}; {where} = {index}"
            test = f"{value} {relation} {x}" + f" and {self.condition(0)}" * self.pick(
                (3, 0), (1, 1)
            )
            return [f"{value} = {term()}", f"if {test}:", f"    {self.random.choice(chosen)}"]

        return self.pick(
            (4, (f"{x} = {start}", lambda: [f"{x} {self.random.choice('+-')}= {term()}"], [x])),
            (1, (f"{x} = 0", lambda: [f"{x} += {self.integer(1)} % 5"], [x])),
            (1, (f"{x} = 3", lambda: [f"{x} ^= {self.integer(1)} % 64"], [x])),
            (1, (f"{x} = 1.5", lambda: [f"{x} *= 1.0 if {self.condition(0)} else -1.0"], [x])),
            (2, (f"{x} = {start}", lambda: [f"{x} = {extreme}({x}, {term()})"], [x])),
            (3, (f"{x}, {where} = {start}, -1", choose, [x, where])),
            (1, (f"{x} = {start}", lambda: [f"{x} = {term()}"], [x])),
        )

    def block(self):
        steps = [self.maybe(update()) for _, update, _ in self.totals]
        names = [name for _, _, each in self.totals for name in each]
        element = f"out[{self.index('H')}, {self.index('W')}]"
        if self.random.random() < 0.5 or not steps:
            value = self.random.choice(names) if names and self.random.random() < 0.6 else None
            steps.append(
                self.pick((2, [f"{element} = {value or self.bounded()}"]), (1, self.scatter()))
            )
        self.random.shuffle(steps)
        return [line for step in steps for line in step]

    def scatter(self):
        index = f"k[{self.index('W')}]"
        place = self.random.choice((f"counts[{index}]", f"out[{index}, {self.index('W')}]"))
        value = self.pick((1, "1"), (2, f"{self.integer(1)} % 11"), (2 * ("out" in place), "v[1]"))
        forms = [f"{place} += {value}"], [f"{place} = max({place}, {value})"]
        return self.maybe(self.random.choice(forms))

    def maybe(self, lines):
        is_conditional = self.random.random() < 0.25
        return [f"if {self.condition(0)}:", *indented(lines)] if is_conditional else lines

    def number(self, depth):
        """Mostly of the inputs, which leaves the iterations independent."""
        found = super().number(depth)
        is_fed_back = "out[" in found or "row[" in found
        return self.number(depth) if is_fed_back and self.random.random() < 0.9 else found


def indented(lines):
    return [f"    {line}" for line in lines]
