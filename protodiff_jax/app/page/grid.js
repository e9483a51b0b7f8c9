// The views that list many images. A list keeps its order until it is opened again.

import { $, button, counted, describe, element, figure, figures, heading } from "./parts.js";
import { ask, change, picture, reasonsOf, say, server } from "./server.js";
import { inSight, mayChange } from "./sight.js";

const AT_FIRST = 12;
const MORE = 120;

export function gridView(list, ifEmpty) {
  const numbers = new WeakMap(); // From a figure to its image.
  const cards = new WeakMap(); // From a figure to the card that it shows.
  const near = new Set(); // The figures that are in sight, or nearly.
  const observer = new IntersectionObserver(watch, { root: $("#view"), rootMargin: "400px" });
  let selected = [];
  let group = null; // A whole section is selected, beyond the images that it shows.
  let warned = false; // The user has been told that part of the selection is out of sight.

  const all = () => [...$("#view").querySelectorAll("figure")];
  const inUse = () => [...new Set([...near, ...selected])]; // Only these figures' cards are fetched.
  const labelOf = (made) => cards.get(made)?.label || cards.get(made)?.guess;

  // The page may have their cards already, and then the server has nothing new to tell.
  function watch(entries) {
    for (const each of entries) near[each.isIntersecting ? "add" : "delete"](each.target);
    view.draw();
  }

  function select(chosen, scroll = false) {
    for (const made of selected) made.classList.remove("selected");
    [selected, group, warned] = [chosen, null, false];
    for (const made of selected) made.classList.add("selected");
    selected.at(-1)?.focus({ preventScroll: true });
    if (scroll) selected.at(-1)?.scrollIntoView({ block: "nearest" });
    say(selected.length > 1 ? `${counted(selected.length, "image")} selected.` : "");
  }

  function extend(made, scroll) {
    const order = all();
    const [from, to] = [order.indexOf(selected[0] ?? made), order.indexOf(made)];
    const range = order.slice(Math.min(from, to), Math.max(from, to) + 1);
    select(from < to ? range : range.reverse(), scroll);
  }

  function drawFigure(number) {
    const made = figure(picture(number), picture(number, "large"));
    made.onclick = (event) => {
      const others = selected.filter((other) => other !== made);
      if (event.shiftKey) extend(made);
      else if (event.ctrlKey || event.metaKey) select(selected.includes(made) ? others : [...others, made]);
      else select([made]);
    };
    numbers.set(made, number);
    observer.observe(made);
    return made;
  }

  function drawSection({ title, images, accept, group: isGroup }) {
    const grid = element("div", { className: "grid" });
    const showMore = (count) => {
      grid.append(...images.slice(grid.children.length, grid.children.length + count).map(drawFigure));
      more.hidden = grid.children.length === images.length;
    };
    const more = button("Show more", () => showMore(MORE));
    const acceptAll = async () => {
      if (await change("label", { label: accept, unseen: images, replace: false })) say(`Accepted the guesses of ${accept}.`);
    };
    const selectAll = () => {
      select([...grid.children].reverse());
      group = { images, shown: grid.firstChild.firstChild };
      say("Now choose the group's class. Images that have a label keep it.");
    };
    showMore(AT_FIRST);
    const actions = [
      accept && button(`Accept all ${figures(images.length)}`, acceptAll),
      isGroup && button("Name the group", selectAll),
    ];
    const top = element("div", { className: "heading" }, heading(title, images.length), ...actions);
    return element("section", {}, top, grid, more);
  }

  // The figure above or below, in whichever section it is.
  function neighbour(made, down) {
    const { left, top } = made.getBoundingClientRect();
    const order = all();
    const place = order.indexOf(made);
    const beyond = down ? order.slice(place + 1, place + 50) : order.slice(Math.max(place - 50, 0), place).reverse();
    const rows = beyond.map((other) => [other, other.getBoundingClientRect()]).filter(([, box]) => box.top !== top);
    const row = rows.filter(([, box]) => box.top === rows[0][1].top);
    return row.sort(([, a], [, b]) => Math.abs(a.left - left) - Math.abs(b.left - left))[0]?.[0];
  }

  function mayLabel() {
    if (!selected.length) say("Select an image first, by a click or an arrow key.", true);
    if (!selected.length || !mayChange(group?.shown ?? selected.at(-1).firstChild)) return false;
    const hidden = selected.filter((made) => !inSight(made.firstChild)).length;
    if (group || !hidden || warned) return true;
    warned = true;
    say(`Nothing was changed, since ${hidden} of the selected are out of sight. Press again to change them all.`, true);
    return false;
  }

  const view = {
    wanted: () => inUse().map((made) => numbers.get(made)),
    enlarge: () => selected.at(-1)?.querySelector(".enlarge").click(),

    async open() {
      observer.disconnect();
      near.clear();
      select([]);
      const waiting = element("p", {}, "Working…");
      $("#view").replaceChildren(waiting);
      const { sections } = await ask(`list/${list}`).catch((error) => ((waiting.textContent = error.message), {}));
      if (sections?.length === 0) waiting.textContent = ifEmpty;
      else if (sections) waiting.replaceWith(...sections.map(drawSection));
    },

    draw() {
      for (const made of inUse()) {
        const card = server.state.cards[numbers.get(made)];
        if (!card || JSON.stringify(card) === JSON.stringify(cards.get(made))) continue;
        describe(made, card, reasonsOf(card));
        cards.set(made, card);
      }
    },

    move(key, extending) {
      const [order, last] = [all(), selected.at(-1)];
      const place = order.indexOf(last);
      const targets = {
        ArrowRight: () => order[place + 1],
        ArrowLeft: () => order[place - 1],
        ArrowDown: () => neighbour(last, true),
        ArrowUp: () => neighbour(last, false),
      };
      const next = last ? targets[key]() : (order.find(inSight) ?? order[0]);
      if (next && extending) extend(next, true);
      else if (next) select([next], true);
    },

    give(label) {
      if (!mayLabel()) return;
      if (group && label) {
        const images = selected.filter((made) => inSight(made.firstChild)).map((made) => numbers.get(made));
        change("label", { label, images, unseen: group.images, replace: false });
        return select([]);
      }
      change("label", { label, images: selected.map((made) => numbers.get(made)) });
      if (label) view.move("ArrowRight");
    },

    // Each selected guess becomes the user's own label.
    agree() {
      if (!mayLabel()) return;
      const lacking = selected.filter((made) => !labelOf(made)).length;
      if (lacking) return say(`Nothing was changed, since there is no guess yet for ${counted(lacking, "image")}.`, true);
      for (const [label, chosen] of Map.groupBy(selected, labelOf)) {
        change("label", { label, images: chosen.map((made) => numbers.get(made)) });
      }
      view.move("ArrowRight");
    },
  };
  return view;
}
