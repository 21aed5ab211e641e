// Stepping, details, findings and search.
// All text and numbers come ready made in #data, and reach the page through textContent alone.
const { title, leftOut, nodes, steps, times, findings, undrawn } = JSON.parse($("data").textContent);
const panel = document.querySelector("aside");
const OVERVIEW = -1; // Position 0 shows the inputs alone, and position n what is known after n steps.
let position = OVERVIEW;
let opened = null;
const isKnown = (time) => position === OVERVIEW || time <= position;

function add(parent, tag, textContent = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent, className }));
}

// Text that may wrap anywhere but inside the row of a matrix.
function write(element, text) {
  element.replaceChildren();
  text.split(/(\[+[^[\]\n]{1,48}\]+,?)/).forEach((part, n) => (n % 2 ? add(element, "span", part, "row") : element.append(part)));
}

function mark(name, ids) {
  for (const element of svg.querySelectorAll(`.${name}`)) element.classList.remove(name);
  for (const id of ids) $(id)?.classList.add(name);
}

// Show as much of an element as the panel can, from its top. scrollIntoView would scroll a notebook too.
function scrollPanelTo(element) {
  const [box, frame] = [element.getBoundingClientRect(), panel.getBoundingClientRect()];
  panel.scrollTop += Math.min(box.top - frame.top, Math.max(0, box.bottom - frame.bottom));
}

// Details and findings

function showDetails() {
  mark("selected", [opened]);
  $("details").hidden = !opened;
  if (!opened) return;
  const [heading, list] = $("details").children;
  heading.textContent = nodes[opened].name;
  list.replaceChildren();
  for (const [label, fact, time] of nodes[opened].facts) {
    if (!isKnown(time) && label.startsWith("Not finite")) continue; // The heading alone would give it away.
    add(list, "dt", label);
    if (!isKnown(time)) add(list, "dd", "not yet known", "pending");
    else add(list, "dd", fact, /^(Value|Gradient|\.grad)/.test(label) ? "numbers" : "");
  }
}

// A node's details come below the finding that led to it, if one did, so that its remedy stays in view.
function openNode(id, finding) {
  opened = id;
  showDetails();
  if (!id) return;
  (finding ?? $("findings")).after($("details"));
  panel.scrollTop = 0;
  scrollPanelTo(finding ?? $("details"));
  if (svg.classList.contains("close-up") && !$(id).matches(".current, .input")) sendHome();
  reveal(id);
}

for (const [id, { name }] of Object.entries(nodes)) {
  const [node, { x, y, width, height }] = [$(id), homes.get(id)];
  const ring = (className, gap) =>
    shape("rect", className, { x: x - gap, y: y - gap, width: width + 2 * gap, height: height + 2 * gap, rx: 6 + gap });
  node.prepend(ring("halo", 5), ring("ring", 5), ring("focus", 9));
  node.setAttribute("tabindex", 0);
  node.setAttribute("role", "button");
  node.setAttribute("aria-label", name);
  node.addEventListener("click", () => dragged < 5 && openNode(id));
  node.addEventListener("focus", () => node.matches(":focus-visible") && reveal(id));
  node.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && openNode(id));
}

for (const finding of findings) {
  const button = (finding.button = add($("findings"), "button"));
  for (const part of ["summary", "source", "cause", "remedy"]) add(button, "span", finding[part], part);
  button.onclick = () => openNode(finding.node, button);
}

// Search

let matches = [];
let missing = [];
function showMatch(n) {
  const found = matches.length ? [`${n + 1} of ${matches.length}`] : [];
  if (missing.length) found.push(`${missing.length === 1 ? missing[0].name : `${missing.length} matches`} left out`);
  if (matches[n]?.inside) found.push(`${matches[n].name} is in this box`);
  $("matches").value = found.join(", ") || ($("search").value.trim() && (leftOut ? "No match among the nodes drawn" : "No match"));
  openNode(matches[n]?.id ?? null);
}

const searchable = [
  ...Object.entries(nodes).map(([id, { name }]) => ({ id, name })),
  ...undrawn.map(([name, id]) => ({ id, name, inside: true })),
];
let shownMatch = 0;
$("search").oninput = () => {
  const plain = (text) => text.trim().toLowerCase();
  const query = plain($("search").value);
  const isExact = ({ name }) => plain(name) === query;
  let hits = searchable.filter(({ name }) => query && plain(name).includes(query));
  hits.sort((a, b) => isExact(b) - isExact(a));
  if (hits.length && isExact(hits[0]) && !hits[0].id) hits = [hits[0]]; // v1 is not v10.
  [matches, missing] = [hits.filter(({ id }) => id), hits.filter(({ id }) => !id)];
  mark("match", matches.map(({ id }) => id));
  showMatch((shownMatch = 0));
};
$("search").onkeydown = (event) => {
  if (event.key === "Enter" && matches.length) showMatch((shownMatch = (shownMatch + 1) % matches.length));
  if (event.key === "Escape") $("search").blur();
};

// Stepping

function hideTheFuture() {
  const until = (time) => Object.keys(nodes).filter((id) => !isKnown(nodes[id][time] ?? 0));
  const edgesOf = (ids) => ids.flatMap((id) => nodes[id].edges.map((edge) => edge.id));
  const hidden = Object.keys(times).filter((id) => !isKnown(times[id]));
  mark("later", [...until("computed"), ...edgesOf(until("computed"))]);
  mark("unlabelled", edgesOf(until("sent")));
  mark("unknown", hidden.map((id) => `a_${id}`));
  mark("calm", [...edgesOf(until("alarmed")), ...hidden.filter((id) => id.endsWith("-fault")).map((id) => id.split("-")[0])]);
  for (const { button, time } of findings) button.hidden = !isKnown(time);
  $("findings").hidden = findings.every(({ button }) => button.hidden);
}

function narration(step) {
  if (step) {
    const count = (list) => list.filter((other) => other.pass === step.pass).length;
    return [`${step.pass} pass, step ${count(steps.slice(0, position))} of ${count(steps)}`, step.text];
  }
  if (position === 0) return ["The inputs", "Nothing has been computed yet."];
  const passes = steps.at(-1)?.pass === "Backward" ? "the forward and the backward pass" : "the forward pass";
  return [document.title, steps.length ? `Step through ${passes}, or open a node.` : "Open the node for its details."];
}

function frame() {
  const step = steps[position - 1];
  sendHome();
  if (step) frameStep(step.node, nodes[step.node].edges);
  else fit();
}

function go(to) {
  position = $("position").value = Math.max(OVERVIEW, Math.min(steps.length, to));
  const step = steps[position - 1];
  const edges = step ? nodes[step.node].edges : [];
  hideTheFuture();
  mark("current", step ? [step.node] : []);
  mark("input", edges.map((edge) => edge.from));
  mark("active", edges.map((edge) => edge.id));
  $("previous").disabled = position === OVERVIEW;
  $("next").disabled = position === steps.length;
  const [heading, text] = narration(step);
  $("step").children[0].textContent = heading;
  write($("step").children[1], text);
  openNode(null);
  panel.scrollTop = 0;
  frame();
}

const actions = {
  next: () => go(position + 1),
  previous: () => go(position - 1),
  all: () => go(OVERVIEW),
  "zoom-in": () => zoom(1.3),
  "zoom-out": () => zoom(1 / 1.3),
  fit: () => (sendHome(), fit()),
};
for (const [id, action] of Object.entries(actions)) $(id).onclick = action;
$("position").max = steps.length;
$("position").oninput = () => go(Number($("position").value));

const keys = {
  ArrowRight: actions.next, ArrowLeft: actions.previous, Escape: actions.all,
  Home: () => go(0), End: () => go(steps.length), "/": () => $("search").focus(),
  "+": actions["zoom-in"], "=": actions["zoom-in"], "-": actions["zoom-out"], 0: actions.fit,
};
const pans = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] };
addEventListener("keydown", (event) => {
  if (event.target === $("search") || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = event.shiftKey && pans[event.key] ? () => pan(...pans[event.key]) : keys[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("resize", () => $("graph").clientWidth && (opened ? reveal(opened) : frame()));

document.title = `Graph of ${title}`;
$("left-out").textContent = leftOut;
$("left-out").hidden = !leftOut;
go(OVERVIEW);
