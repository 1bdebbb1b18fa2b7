// The choice for a typed shape, as `Entry.choose` makes it. `lookup.py` writes the data.
const f32 = Math.fround;
const divisor = (b) => { if (b == 0) throw new RangeError(); return b; };
const mod = (a, b) => { const rest = a % divisor(b); return rest * b < 0 ? rest + b : rest; };
const bits = (combine) => (a, b) => Number(combine(BigInt(a), BigInt(b)));
const operators = { // with Python's meanings
  Add: (a, b) => a + b, Sub: (a, b) => a - b, Mult: (a, b) => a * b, Div: (a, b) => a / divisor(b),
  Mod: mod, FloorDiv: (a, b) => (a - mod(a, b)) / b, USub: (a) => -a, Not: (a) => !a,
  BitAnd: bits((a, b) => a & b), BitOr: bits((a, b) => a | b), BitXor: bits((a, b) => a ^ b),
  Eq: (a, b) => a == b, NotEq: (a, b) => a != b,
  Lt: (a, b) => a < b, LtE: (a, b) => a <= b, Gt: (a, b) => a > b, GtE: (a, b) => a >= b,
  abs: Math.abs, bool: Boolean, max: Math.max,
};

function evaluate(node, values) {
  if (!Array.isArray(node)) return node;
  const [operator, ...operands] = node, value = (operand) => evaluate(operand, values);
  if (operator === "Name") return values[operands[0]];
  if (operator === "And") return operands.reduce((result, next) => result && value(next), true);
  if (operator === "Or") return operands.reduce((result, next) => result || value(next), false);
  return operators[operator](...operands.map(value));
}

function gemmFeatures(values) {
  const [m, n, k, b] = Object.values(values).map(f32);
  return { m, n, k, b, r_mn: m / n, r_mk: m / k, r_nk: n / k, r_mnk: m / f32(n / k), workload: f32(f32(m * n) * b) / 20 };
}

function cost([rows, columns, ...weights], { m, n, k }, b) {
  const down = Math.ceil(m / rows), across = Math.ceil(n / columns), tiles = b * down * across;
  const terms = [1, tiles, tiles * k, b * m * n, b * across * (m % rows > 0), b * down * (n % columns > 0)];
  return terms.reduce((total, term, place) => total + weights[place] * term, 0);
}

function leafFor(tree, features) {
  let place = 0;
  while (!tree[place].ranking) {
    const { feature, most } = tree[place++];
    // To go to a branch's other side, pass over all the nodes of its first.
    for (let open = f32(evaluate(feature, features)) <= most ? 0 : 1; open; ) open += tree[place++].ranking ? -1 : 1;
  }
  return tree[place];
}

// The index of the choice, if there is one, and what made it.
function choose(entry, values) {
  const holds = (condition) => { try { return evaluate(condition, values); } catch { return false; } };
  const pin = entry.pins.find((pin) => Object.values(values).every((value, place) => value === pin[place]));
  if (pin) return [pin.at(-1), "pin"];
  const fallback = entry.fallbacks.find(([, condition]) => holds(condition))?.[0];
  if (!holds(entry.familiar)) return [fallback, "unfamiliar"];
  const { ranking, byFormula } = leafFor(entry.tree, entry.isGemm ? gemmFeatures(values) : values);
  const time = (index) => cost(entry.formula[index], values, entry.hasBatch ? values.b : 1);
  const order = byFormula ? [...ranking].sort((a, b) => time(a) - time(b)) : ranking;
  const chosen = order.find((index) => holds(entry.conditions[index]));
  return [chosen ?? fallback, chosen === order[0] && chosen !== undefined ? "tree" : "guard"];
}

for (const form of document.querySelectorAll("form.lookup")) {
  const entry = JSON.parse(form.dataset.entry), inputs = [...form.querySelectorAll("input")];
  const read = (input) => ({ number: input.valueAsNumber, checkbox: input.checked })[input.type] ?? input.value;
  const [choice, reason] = form.querySelector("output").children;
  form.oninput = () => {
    const wrong = inputs.find((input) => !input.validity.valid);
    const values = Object.fromEntries(inputs.map((input) => [input.dataset.key, read(input)]));
    const [index, source] = wrong ? [] : choose(entry, values);
    const isSilent = source === "unfamiliar" && "autotunes" in form.dataset;
    choice.textContent = isSilent ? "" : (entry.labels[index] ?? "");
    reason.textContent = wrong
      ? `${wrong.dataset.key}: ${wrong.validationMessage}`
      : form.dataset[index === undefined ? "none" : source];
  };
  form.onsubmit = () => false;
  form.oninput();
}
