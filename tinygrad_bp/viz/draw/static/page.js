// Stepping, details, findings and search.
// All text and numbers come ready made in #data, and reach the page through textContent alone.
const views = JSON.parse($("data").textContent); // the whole graph, then the insides of its folds
let title, leftOut, nodes, steps, times, findings, layers, undrawn; // of the view that is shown
const trail = []; // the open folds, outermost first: each with the view and the position that it was opened from
let shown;
const panel = document.querySelector("aside");
const OVERVIEW = -1; // Position 0 shows the inputs alone, and position n what is known after n steps.
let position = OVERVIEW;
let picked = null;
const isKnown = (time) => position === OVERVIEW || time <= position;

function add(parent, tag, textContent = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent, className }));
}

// Text that wraps at no place inside a number, and inside a range or the row of a matrix only if that is too long.
function write(element, text) {
  const numbers = (parent, words) =>
    words.split(/((?<![\w.])[[(]*-?\d[\d.]*(?:e-?\d+)?[\]),]*)/).forEach((part, n) => (n % 2 ? add(parent, "span", part, "number") : parent.append(part)));
  element.replaceChildren();
  text.split(/(\[+[^[\]\n]{1,48}\]+,?|-?\d\S* … -?\d\S*)/).forEach((part, n) => numbers(n % 2 ? add(element, "span", "", "row") : element, part));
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
  mark("selected", [picked]);
  $("details").hidden = !picked;
  if (!picked) return;
  const [button, heading, list] = $("details").children;
  button.hidden = !nodes[picked].opens;
  heading.textContent = nodes[picked].name;
  list.replaceChildren();
  for (const [label, fact, time] of nodes[picked].facts) {
    if (!isKnown(time) && label.startsWith("Not finite")) continue; // The heading alone would give it away.
    add(list, "dt", label);
    if (!isKnown(time)) add(list, "dd", "not yet known", "pending");
    else if (/^(Value|Gradient|\.grad holds)$/.test(label)) addGrid(list, fact);
    else write(add(list, "dd"), fact);
  }
}

// A grid keeps its rows, and scrolls sideways if it must.
function addGrid(list, text) {
  const grid = add(list, "dd", "", "numbers");
  write(grid, text);
  grid.onscroll = () => hideCutText(grid.querySelectorAll(".number"), grid);
  queueMicrotask(grid.onscroll);
}

// A node's details come below the finding that led to it, if one did, so that its remedy stays in view.
function pick(id, finding) {
  picked = id;
  showDetails();
  if (!id) return;
  (finding ?? $("findings")).after($("details"));
  panel.scrollTop = 0;
  scrollPanelTo(finding ?? $("details"));
  reveal(id);
}

function addRings(id, name) {
  const [node, { x, y, width, height }] = [$(id), homes.get(id)];
  const ring = (className, gap) =>
    shape("rect", className, { x: x - gap, y: y - gap, width: width + 2 * gap, height: height + 2 * gap, rx: 6 + gap });
  node.prepend(ring("halo", 5), ring("ring", 5), ring("focus", 9));
  node.setAttribute("tabindex", 0);
  node.setAttribute("role", "button");
  node.setAttribute("aria-label", name);
  node.addEventListener("focus", () => node.matches(":focus-visible") && reveal(id));
  node.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && pick(id));
}

// The first click of a double one may zoom to its node, and so take that from under the second.
let clicked;
$("graph").onclick = (event) => {
  if (event.detail > 1) return;
  clicked = dragged < 5 ? event.target.closest(".node[tabindex]")?.id : null;
  if (clicked) pick(clicked);
};
$("graph").ondblclick = () => openFold(clicked);

// Views: the whole graph, or the inside of a fold

function show(next) {
  ({ title, leftOut, nodes, steps, times, findings, layers, undrawn } = shown = next);
  showDrawing(shown.svg);
  for (const [id, { name }] of Object.entries(nodes)) addRings(id, name);
  for (const button of $("findings").querySelectorAll(":scope > button")) button.remove();
  for (const finding of findings) {
    const button = (finding.button = add($("findings"), "button"));
    for (const part of ["summary", "source", "cause", "remedy"]) write(add(button, "span", "", part), finding[part]);
    button.onclick = () => pick(finding.node, button);
  }
  $("position").max = steps.length;
  $("left-out").textContent = leftOut;
  $("left-out").hidden = !leftOut;
  $("close").hidden = !trail.length;
  matches = [];
  $("matches").value = "";
}

// The fold of the current step opens at its own first step of the same pass, and any other as an overview.
function openFold(id) {
  if (!nodes[id]?.opens) return;
  const pass = steps[position - 1]?.node === id ? steps[position - 1].pass : null;
  trail.push({ from: shown, position, pass });
  show(views[nodes[id].opens]);
  go(pass ? steps.findIndex((step) => step.pass === pass) + 1 : OVERVIEW);
}

function closeFold() {
  const { from, position } = trail.pop();
  show(from);
  go(position);
}

// Stepping past either end of the pass that a fold was opened in goes on outside it.
const leavesFold = (by) => trail.at(-1)?.pass && steps[position - 1]?.pass === trail.at(-1).pass && steps[position - 1 + by]?.pass !== trail.at(-1).pass;
function stepBy(by) {
  if (!leavesFold(by)) return go(position + by);
  closeFold();
  if (by > 0) stepBy(by);
}

// Search

let matches = [];
let missing = [];
let nextMatch = 0; // Typing previews the first match, and the first Enter stays on it.
function showMatch(n) {
  const found = matches.length ? [`${n + 1} of ${matches.length}`] : [];
  if (missing.length) found.push(`${missing.length === 1 ? missing[0].name : `${missing.length} matches`} left out`);
  if (matches[n]?.note) found.push(`${matches[n].name} ${matches[n].note}`);
  $("matches").value = found.join(", ") || ($("search").value.trim() && (leftOut ? "No match among the nodes drawn" : "No match"));
  pick(matches[n]?.id ?? null);
}

function search() {
  const plain = (text) => text.trim().toLowerCase();
  const query = plain($("search").value);
  const isExact = ({ name }) => plain(name) === query;
  const searchable = [
    ...Object.entries(nodes).map(([id, { name }]) => ({ id, name })),
    ...Object.entries(layers)
      .filter(([name, ids]) => nodes[ids[0]].name !== name)
      .map(([name, ids]) => ({ id: ids[0], ids, name, note: "starts here" })),
    ...undrawn.map(([name, id]) => ({ id, name, note: "is in this box" })),
  ];
  let hits = searchable.filter(({ name }) => query && plain(name).includes(query));
  if (query && !hits.length && trail.length) return closeFold(), search();
  hits.sort((a, b) => isExact(b) - isExact(a));
  if (hits.length && isExact(hits[0]) && !hits[0].id) hits = [hits[0]]; // v1 is not v10.
  [matches, missing] = [hits.filter(({ id }) => id), hits.filter(({ id }) => !id)];
  mark("match", matches.flatMap(({ id, ids }) => ids ?? [id]));
  showMatch((nextMatch = 0));
}

function endSearch() {
  $("search").value = $("matches").value = "";
  matches = [];
  mark("match", []);
  ($(picked) ?? $("next")).focus();
}
$("search").oninput = search;
$("search").onkeydown = (event) => {
  if (event.key === "Enter" && matches.length) showMatch(nextMatch++ % matches.length);
  if (event.key === "Escape") event.preventDefault(), endSearch();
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

const inputs = () => Object.keys(nodes).filter((id) => !nodes[id].computed);

function narration(step) {
  if (step) {
    const count = (list) => list.filter((other) => other.pass === step.pass).length;
    return [`${step.pass} pass, step ${count(steps.slice(0, position))} of ${count(steps)}`, step.text];
  }
  if (position === 0) return ["The inputs", `Nothing has been computed yet.\n\n${inputs().map((id) => nodes[id].name).join(", ")}`];
  const passes = steps.at(-1)?.pass === "Backward" ? "the forward and the backward pass" : "the forward pass";
  return [title, steps.length ? `Step through ${passes}, or pick a node.` : "Pick the node for its details."];
}

function frame() {
  const step = steps[position - 1];
  sendHome();
  if (step) frameStep(step.node, nodes[step.node].edges);
  else if (position === 0 && inputs().length) frameCards(inputs());
  else fit();
}

// What had the keyboard's focus may be gone, or out of sight.
function keepFocusVisible(had) {
  if (had === document.body || !document.hasFocus()) return;
  const isNode = had.matches(".node");
  if (isNode || !had.isConnected || !had.offsetParent) ((isNode && svg.querySelector(".current")) || $("next")).focus({ preventScroll: true });
}

function go(to) {
  position = $("position").value = Math.max(OVERVIEW, Math.min(steps.length, to));
  const step = steps[position - 1];
  const edges = step ? nodes[step.node].edges : [];
  hideTheFuture();
  mark("current", step ? [step.node] : []);
  mark("active", edges.map((edge) => edge.id));
  // A button that is really disabled would lose the focus.
  $("previous").setAttribute("aria-disabled", position === OVERVIEW);
  $("next").setAttribute("aria-disabled", position === steps.length && !leavesFold(1));
  $("open").hidden = !nodes[step?.node]?.opens;
  const [heading, text] = narration(step);
  $("step").querySelector("h2").textContent = heading;
  $("place").textContent = step?.place ?? "";
  write($("step").querySelector("pre"), text);
  pick(null);
  panel.scrollTop = 0;
  keepFocusVisible(focused);
  frame();
}

let focused = document.body;
addEventListener("focusin", (event) => (focused = event.target));

const actions = {
  next: () => stepBy(1),
  previous: () => stepBy(-1),
  all: () => go(OVERVIEW),
  open: () => openFold(steps[position - 1]?.node),
  "open-picked": () => openFold(picked),
  close: closeFold,
  "zoom-in": () => zoom(1.3),
  "zoom-out": () => zoom(1 / 1.3),
  fit: () => (sendHome(), fit()),
};
for (const [id, action] of Object.entries(actions)) $(id).onclick = action;
$("position").oninput = () => go(Number($("position").value));

const keys = {
  ArrowRight: actions.next, ArrowLeft: actions.previous, Escape: () => (trail.length ? closeFold() : go(OVERVIEW)),
  o: () => openFold(picked ?? steps[position - 1]?.node),
  Home: () => go(0), End: () => go(steps.length), "/": () => $("search").focus(),
  "+": actions["zoom-in"], "=": actions["zoom-in"], "-": actions["zoom-out"], 0: actions.fit,
};
const pans = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] };
addEventListener("keydown", (event) => {
  if (event.target === $("search") || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = event.shiftKey && pans[event.key] ? () => pan(...pans[event.key]) : keys[event.key] ?? keys[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("resize", () => $("graph").clientWidth && (viewMoved(), picked ? reveal(picked) : frame()));

show(views[0]);
document.title = title;
go(OVERVIEW);
