"""Draws a program from a seed, by a grammar in which `<name>` stands for a phrase of that kind."""

import random
import re

from .program import GLOBALS, INPUT_FIELDS, Program, Statement

INFER_GRAD = (None, True, False)

# The first of each kind needs no further phrase of that kind.
PHRASES = {
    "number": [
        "<atom>",
        "<atom>",
        "(<number> + <number>)",
        "(<number> - <literal>)",
        "(<number> * <number>)",
        "(-<number>)",
        "(<number> / (1.5 + <number> ** 2))",
        "(1.5 ** ti.sin(<number>))",
        "(<number> % 0.83)",
        "abs(<number>)",
        "min(<number>, <number>)",
        "max(<number>, <literal>)",
        "sum([<number>, <atom>, <atom>])",
        "sum(<field>[i] for i in range(N))",
        "(<number> if <condition> else <number>)",
        "ti.sin(<number>)",
        "ti.sqrt(1 + <number> ** 2)",
        "ti.max(<number>, <number>)",
        "ti.atan2(<number>, 1.2)",
        "np.tanh(<number>)",
        "np.exp(np.cos(<number>))",
        "np.maximum(<number>, <literal>)",
        "<pair>.dot(<pair>)",
        "<pair>.sum()",
        "np.sum(np.sin(<pair>))",
        "ti.ad.constant(<number>)",
        "math.sin(ti.ad.constant(<number>))",
        "int(3.1 * <number> + 0.13)",
    ],
    "atom": [
        *["<local>"] * 3,
        *["<field>[<k>]"] * 3,
        "<literal>",
        "<row>[<k>]",
        "energy(<field>)",
        "v[<k>][<bit>]",
        "u[<bit>]",
        "grid[<bit>, <k>]",
    ],
    "pair": [
        "u",
        "v[<k>]",
        "ti.Vector([<number>, <atom>])",
        "(<pair> * <atom>)",
        "(<pair> + <pair>)",
        "moments(<atom>)",
    ],
    "condition": ["<atom> > 0.137", "<number> < 0.291", "abs(<atom>) >= 0.513"],
    "local": ["a", "b", "c"],
    "k": ["0", "1", "2", "3"],
    "bit": ["0", "1"],
    "state": ["y", "z", "s", "f", "g", "body.old"],
    "written": ["<state>"] * 8 + ["fixed"],
    "field": ["<written>", "<written>", "x", "w"],
    "row": ["row", "row", "fixed_row"],
    "distinct": ["x, y", "w, z", "y, z", "z, s", "f, g", "g, f", "body.old, body.new"],
    "keeper": ["notes[<bit>]", "table['key']", "body.memory", "memory"],
    "holder": ["notes", "array", "u"],
    "place": ["<local>", "<keeper>", "<keeper>", "<keeper>", "array[<k>]", "u[<bit>]"],
    "hidden": [
        "<place>",
        "<place>",
        "identity(<stripped>)",
        "(lambda: <stripped>)()",
        "max(<stripped>, <literal>)",
        "ti.cos(<stripped>)",
        "sum([<stripped> for _ in range(2)])",
        "(<literal> if <condition> else <stripped>)",
        "(c := <stripped>)",
        "[<literal>, <stripped>][<bit>]",
    ],
    "stripped": ["float(<number>)", "math.sin(<number>)", "<field>.to_numpy()[<k>]", "<field>.to_numpy().sum()"],
}

CORE = [
    "measure(<field>, <number>)",
    "advance(<written>, <number>)",
    "transform(<field>, <written>)",
    "accumulate(<field>, <written>)",
    "clamp(<written>)",
    "<local> = <number>",
    "<local> = <number>",
    "<written>[<k>] = <number>",
]

# A program has the core and a few of these themes, so that their statements meet each other often.
THEMES = {
    "numbers": [
        "<local> += <number>",
        "<local>, <local> = <atom>, <atom>",
        "<written>[<k>] = <literal>",
        "<written>[<k>] += <number>",
        "<written>[<k>] *= <literal>",
        "assign(<written>, <k>, <number>)",
        "loss[None] /= 3",
        "loss[None] += <number>",
        "loss[None] = loss[None] * ti.cos(<number>)",
        "<local> = ti.sin(loss[None])",
        "<keeper> = <number>",
        "advance(<written>, identity(<keeper>))",
    ],
    "vectors": [
        "u = <pair>",
        "u = v[<k>]",
        "u[<bit>] = <number>",
        "v[<k>] = <pair>",
        "v[<k>] = [<number>, <literal>]",
        "v[<k>] += <pair>",
        "v[<k>][<bit>] *= <atom>",
        "spread(<field>)",
        "measure_along(<pair>)",
        "measure_along(ti.ad.constant(<pair>))",
    ],
    "copies": [
        "<written>.fill(<literal>)",
        "<written>.fill(<number>)",
        "<written>.from_numpy(array)",
        "<written>.from_numpy(ti.ad.constant(<field>) * 0.5)",
        "<written>.from_numpy(np.linspace(0.1, 0.9, N) * <atom>)",
        "<written>.copy_from(<field>)",
        "array[<k>] = <literal>",
        "absorb(array, <written>)",
        "measure_array(array)",
    ],
    "ndarrays": [
        "export(<field>, <row>)",
        "absorb(<row>, <written>)",
        "measure_array(<row>)",
        "measure_detached(<row>)",
        "<row>[<k>] = <number>",
        "<row>.fill(<literal>)",
        "<row>.copy_from(<row>)",
        "scale_array(<row>, <number>)",
    ],
    "looking": [
        "print(<number>, <pair>)",
        'print(f"{<atom>:.3f}", "%g" % <atom>)',
        "print(<field>.to_numpy())",
        "log.append(<stripped>)",
        "log.append(<field>.to_torch())",
        "<local> = ti.ad.constant(<stripped>)",
        "if <stripped> > 0.137:\n    advance(<written>, <literal>)",
    ],
    "stripping": [
        "<local> = <stripped>",
        "advance(<written>, <stripped>)",
        "<written>[<k>] = <atom> * <stripped>",
        "array = <field>.to_numpy() * 0.5",
        "array[<k>] = <stripped>",
        "export(<field>, array)",
        "absorb(array, <written>)",
        "<written>.from_numpy(array)",
        "log.append(<stripped>)",
        "<local> = <hidden>",
        "<written>[<k>] = <hidden>",
        "measure(<field>, <hidden>)",
        "<place> = <stripped>",
        "<place> += <stripped>",
        "<place> = <stripped>\nadvance(<written>, <place>)",
        "loss[None] += <place> * <atom>",
        "log.append(<stripped>)\n<local> = log.pop()",
        "log = [<stripped>]\nmeasure(<field>, log[-1])",
        "alias = notes\nalias[<bit>] = <stripped>\nmeasure(<field>, notes[<bit>])",
        "store(<holder>, <bit>, <stripped>)",
        "for c in [<literal>, <stripped>]:\n    advance(<written>, c)",
        "measure_along(ti.Vector([<place>, <stripped>]))",
        "notes[:] = [<literal>, <stripped>]\nmeasure(<field>, notes[1])",
        "table.update(key=<stripped>)\n<written>.fill(table['key'])",
        "setattr(body, 'memory', <stripped>)\nloss[None] += body.memory",
        "notes.insert(0, <stripped>)\n<written>[<k>] = notes[0]",
        "<local>, <keeper> = <atom>, <stripped>",
        "array *= <stripped>\nmeasure_array(array)",
        "store(array, <k>, <stripped>)\n<written>.from_numpy(array)",
        "u = u * <stripped>",
        "v[<k>] = [<place>, <stripped>]",
        "def inner():\n    nonlocal c\n    c = <stripped>\ninner()",
        "rate = <stripped>\ndamp()",
        "through_scratch(<state>, scale=<stripped>)",
        "weights[<k>] = <stripped>\ncustom_weigh(<state>, weights)",
        "<keeper> = <literal>\n<keeper> = <stripped>\nmeasure(<field>, <keeper>)",
        "alias = array\nalias *= <stripped>\nmeasure_array(array)",
        "for alias in [notes]:\n    alias += [<stripped>]\nmeasure(<field>, notes[-1])",
        "functools.partial(advance, <written>, <stripped>)()",
        "list(map(advance, [<written>], [<stripped>]))",
        "def inner(dt=<stripped>):\n    advance(y, dt)\ninner()",
        "match [<stripped>]:\n    case [c]:\n        measure(<field>, c)",
        "c = <stripped>\nc += <atom>",
        "<local> = ti.Vector([<stripped>, <literal>]).dot(v[<k>])",
    ],
    "unmarked": [
        "transform(<field>, plain)",
        "plain[<k>] = <number>",
        "plain.fill(<literal>)",
        "plain.copy_from(<field>)",
        "accumulate(plain, <written>)",
        "<local> = plain[<k>]",
        "transform(<field>, plain)\ngather(plain, <written>)",
        "advance(plain, <number>)",
        "measure(plain, <literal>)",
        "<written>.copy_from(plain)",
        "quietly(plain.fill, <literal>)",
        "plain_row[<k>] = <number>",
        "measure_array(plain_row)",
        "export(<field>, plain_row)",
        "absorb(plain_row, <written>)",
    ],
    "rebinding": [
        "f, g = g, f",
        "body.step()",
        "body.step()\nbody.swap()",
        "body.old, body.new = body.new, body.old",
        "body.rate = 1.25 - body.rate",
        "damp()",
        "target = <written>\ndamp()",
        "rate = 1.25 - rate",
    ],
    "custom": [
        "custom_transform(<distinct>)",
        "squash(<state>)",
        "through_scratch(<state>, scale=<literal>)",
        "custom_weigh(<state>, weights)",
        "weights[<k>] = <literal>",
        "forgetful(<state>)",
        "nested(<distinct>)",
        "custom_along(<state>, pair)",
        "pair[<bit>] = <literal>",
    ],
    "cuts": [
        "add_stopped(<state>)",
        "quietly(transform, <distinct>)",
        "quietly(advance, <written>, <number>)",
        "quietly(accumulate, <distinct>)",
        "quietly(measure, <field>, <literal>)",
        "quietly(clamp, <written>)",
        "quietly(assign, <written>, <k>, <literal>)",
        "quietly(store, <written>, <k>, <literal>)",
        "quietly(halve, <written>, <k>)",
        "quietly(<written>.fill, <literal>)",
        "<local> = quietly(energy, <field>)",
        "quietly(<written>.copy_from, x)",
        "quietly(squash, <state>)",
        "quietly(spread, <field>)",
        "quietly(export, <field>, <row>)",
        "quietly(scatter, <distinct>)",
        "quietly(scatter_add, <written>)",
        "add_constant(<field>)",
    ],
    "tensors": [
        "t = torch.sin(t) + theta * <literal>",
        "t = t.flip(0) * t",
        "t = t.detach()",
        "with torch.no_grad():\n    t = t * 0.5",
        "t = <field>.to_torch(device='cpu')",
        "t = t * <stripped>",
        "t = t * <atom>",
        "t = t.clone()\nexport(<field>, t)",
        "t = torch.zeros(N, dtype=torch.float64)\nexport(<field>, t)",
        "absorb(t, <written>)",
        "absorb(theta, <written>)",
        "measure_array(t)",
        "measure_array(t)",
        "measure_detached(t)",
        "<written>.from_torch(t)",
        "t = t.clone()\nt[<k>] = <literal>",
        "t = t * 0.5\nmeasure_array(t)\nt *= <literal>",
        "t = t + <field>.to_torch(device='cpu')",
        "t = torch.tensor(array)",
        "measure_array(t[:])",
        "t = t.clone()\nexport(<field>, t[:])",
        "t = t.clone()\nscale_array(t, <atom>)",
        "<written>[<k>] = t.sum()",
        "advance(<written>, t.sum())",
        "quietly(measure_array, t)",
        "advance(<written>, t.tolist()[<k>])",
        "log.append(t.tolist())",
        "t = torch.from_numpy(<field>.to_numpy())",
        "measure_array(<field>.to_torch(device='cpu').detach())",
    ],
    "races": [
        "scan(<written>, <atom>)",
        "running_sum(<field>)",
        "gather(<field>, <written>)",
        "scatter(<field>, <written>)",
        "scatter_add(<written>)",
        "store_one_value(<written>)",
        "store_argument(<written>, <number>)",
        "smooth(<written>)",
        "sweep(<written>, <bit>)",
        "raise_to(<field>, <written>)",
        "index[<k>] = <k>",
        "index[0], index[3] = index[3], index[0]",
    ],
    "indices": [
        "measure_neighbours(<field>, <k>)",
        "store_in_grid(<field>, <k>)",
        "measure_grid(<k>)",
        "pick(<field>, <k>)",
        "divide(<field>, <k>)",
        "measure_at(<field>, <k> + <bit>)",
        "assign(<written>, <k> + <bit>, <atom>)",
    ],
}

START = [
    "a, b, c = x[0], <literal>, w[1]",
    "f, g, u = y, z, ti.Vector([<literal>, <literal>])",
    "array, weights, pair = np.linspace(0.1, 0.9, N), np.linspace(-0.5, 0.7, N), ti.Vector([0.3, 0.6])",
    "t, log, notes, table = theta, [], [<literal>, <literal>], {'key': <literal>}",
]
END = [
    *(f"measure({name}, <literal>)" for name in ("y", "z", "s", "body.old", "fixed")),
    "measure_array(row)",
    "measure_along(u)",
    "loss[None] += ti.sin(a + b * c)",
]
SHARED = "f, g, u, array, weights, pair, t, theta, log, notes, table"


class Writer:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        themes = self.random.sample(list(THEMES), self.random.randint(1, 4))
        self.choices = [CORE, *(THEMES[theme] for theme in themes)]
        self.phrases = dict(PHRASES)
        if "unmarked" in themes:
            self.phrases["written"] = [*PHRASES["written"], "plain", "plain", "plain"]
            self.phrases["row"] = [*PHRASES["row"], "plain_row", "plain_row"]

    def expand(self, text: str, depth: int = 0) -> str:
        def phrase(match: re.Match[str]) -> str:
            if match[1] == "literal":
                return f"{self.random.uniform(0.1, 1.2):.3f}"
            phrases = self.phrases[match[1]]
            stops = match[1] in ("number", "pair") and self.random.random() < 0.3 * (depth + 1)
            return self.expand(phrases[0] if stops else self.random.choice(phrases), depth + 1)

        return re.sub(r"<(\w+)>", phrase, text)

    def block(self, most: int, depth: int) -> tuple[Statement, ...]:
        return tuple(self.statement(depth) for _ in range(self.random.randint(1 + most // 3, most)))

    def statement(self, depth: int) -> Statement:
        if depth < 2 and self.random.random() < 0.15:
            header = self.random.choice(["for _ in range(2):", "for _ in range(3):", "if <condition>:"])
            return Statement(self.expand(header), self.block(3, depth + 1))
        return Statement(self.expand(self.random.choice(self.random.choice(self.choices))))

    def helper(self, name: str) -> Statement:
        """Later statements may call it."""
        body = (Statement(GLOBALS), *self.block(3, 1), Statement(self.expand("return <number>")))
        self.choices.append([f"<local> = {name}(<number>, <atom>, c, {SHARED})"])
        return Statement(f"def {name}(a, b, c, {SHARED}):", body)


def infer_grad_of(seed: int) -> bool | None:
    return INFER_GRAD[seed % len(INFER_GRAD)]


def generate(seed: int) -> Program:
    writer = Writer(seed)
    choice = writer.random.choice
    mode = choice(["tape", "tape", "forward", "differentiable"])
    helpers = (writer.helper("helper"),) if writer.random.random() < 0.3 else ()
    start, end = (tuple(Statement(writer.expand(text)) for text in part) for part in (START, END))
    return Program(
        seed=seed,
        mode=mode,
        infer_grad=infer_grad_of(seed),
        retain_grad=choice([True, False]),
        memory_limit=choice([None, None, 2000, 4000]) if mode == "tape" else None,
        inputs=(choice(INPUT_FIELDS),) if mode == "forward" else (*INPUT_FIELDS, "theta"),
        late_inputs=choice([(), (), (0,), (1, 3)]),
        helpers=helpers,
        body=(*start, *writer.block(12, 0), *end),
    )
