// What the app and the report share. Users' text only ever becomes text nodes and attributes.

export const $ = (selector) => document.querySelector(selector);
export const figures = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${figures(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.floor(100 * share)}%`;

// Children that are false, empty or missing are left out.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (text, onclick, more) => element("button", { type: "button", onclick, ...more }, text);
export const small = (text, className = "") => element("small", { className }, text);

export function tabs(names, current, open) {
  const tab = (name) => button(name, () => open(name), { value: name });
  if (!$("nav").children.length) $("nav").append(...names.map(tab));
  for (const each of $("nav").children) each.ariaPressed = each.value === current;
}

export function enlarge(picture, caption) {
  const dialog = element(
    "dialog",
    { onclick: () => dialog.close(), onclose: () => dialog.remove() },
    element("img", { src: picture, alt: caption }),
    element("p", {}, caption, " ", button("Close")),
  );
  document.body.append(dialog);
  dialog.showModal();
}

export function figure(picture, large = picture) {
  const zoom = () => enlarge(large, made.title);
  const made = element(
    "figure",
    { tabIndex: -1 },
    element("img", { loading: "lazy", src: picture, alt: "", ondblclick: zoom }),
    button("⤢", zoom, { className: "enlarge", ariaLabel: "Enlarge", tabIndex: -1 }),
    element("figcaption"),
  );
  return made;
}

// Writes a card's facts under its figure. `reasons` are pictures of the examples most like it.
export function describe(made, card, reasons = []) {
  const { path, label, accepted, check, doubt, guess, confidence, alternative, truth, note } = card;
  const offered = guess && !label;
  const parts = [
    label && element("b", { className: accepted ? "accepted" : "label" }, label),
    accepted && small("an accepted guess"),
    label && check && !accepted && small("a check"),
    doubt && small(`looks like ${doubt}`, "wrong"),
    offered && element("span", { className: "guess" }, `${guess}? ${percent(confidence)}`),
    offered && alternative && confidence < 0.85 && small(`or ${alternative}`),
    truth && truth !== guess && small(`truth: ${truth}`, "wrong"),
    note && element("b", {}, note),
    offered && reasons.length && element("span", { className: "reasons" }, ...reasons),
    small(path.split("/").at(-1)),
  ];
  made.title = made.firstChild.alt = path;
  made.classList.toggle("labelled", Boolean(label) && !accepted);
  made.lastChild.replaceChildren(...parts.filter(Boolean));
}

export function heading(title, size) {
  return element("h2", {}, title, " ", small(counted(size, "image")));
}
