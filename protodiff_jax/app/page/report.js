// The report's one script is parts.js and then this. report.py writes the data.

const data = JSON.parse($("#data").textContent);
const views = new Map(data.views);

function drawCard(card) {
  const made = figure(data.pictures[card.picture]);
  describe(made, card);
  return made;
}

function drawSection({ title, cards, size, folded }) {
  const grid = element("div", { className: "grid" }, ...cards.map(drawCard));
  const rest = cards.length < size && small(`Only ${figures(cards.length)} of these are shown.`);
  const summary = element("summary", {}, heading(title, size));
  return element("details", { open: !folded }, summary, grid, rest);
}

function show(name) {
  tabs([...views.keys()], name, show);
  $("#view").replaceChildren(...(views.get(name) ?? []).map(drawSection));
}

show([...views.keys()][0]);
