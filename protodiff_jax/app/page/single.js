// The views that show one image at a time: the queue, and the checks, which show no guess.

import { $, button, counted, element, enlarge, percent, small } from "./parts.js";
import { change, picture, reasonsOf, refresh, say, server } from "./server.js";
import { mayChange } from "./sight.js";

const line = (...parts) => element("p", {}, ...parts);

// `upcoming` gives the next images, and `explain` what stands beside the one that is shown.
function oneAtATime({ upcoming, explain, check }) {
  const stage = element("div", { className: "stage" });
  const side = element("aside");
  const leaving = new Set(); // The server has yet to take these off its list.
  let loaded = new Map();
  let described = "";

  const view = {
    current: undefined,
    earlier: [],
    wanted: () => (check || view.current === undefined ? [] : [view.current]),
    card: () => (check ? undefined : server.state.cards[view.current]),
    enlarge: () => view.current !== undefined && enlarge(picture(view.current, "large"), view.card()?.path ?? ""),

    open() {
      $("#view").replaceChildren(element("div", { className: "single" }, stage, side));
      view.current = undefined;
    },

    // The image stays until the user acts, however the server's list changes.
    draw() {
      const next = upcoming().filter((number) => !leaving.has(number));
      view.current ??= next[0];
      const load = (number) => element("img", { src: picture(number, "large"), alt: "The image to label" });
      const numbers = view.current === undefined ? [] : [view.current, ...next.slice(0, 4)];
      loaded = new Map(numbers.map((number) => [number, loaded.get(number) ?? load(number)]));
      const image = loaded.get(view.current);
      if (stage.firstChild !== image) stage.replaceChildren(...(image ? [image] : []));
      const parts = explain(view).filter(Boolean);
      const description = parts.map((part) => part.outerHTML).join();
      if (description === described) return;
      if (side.contains(document.activeElement)) $("#view").focus();
      side.replaceChildren(...parts);
      described = description;
    },

    show(number) {
      view.current = number;
      view.draw();
      refresh();
    },

    // The next image comes at once. This one comes back if the change could not be saved.
    async leave(path, body) {
      const number = view.current;
      leaving.add(number);
      view.earlier.push(number);
      view.current = undefined;
      view.draw();
      const saved = await change(path, { images: [number], ...body });
      leaving.delete(number);
      if (saved) view.draw();
      else view.show(number);
    },

    give(label) {
      if (view.current === undefined || !mayChange(stage.firstChild)) return;
      say("");
      if (label) view.leave("label", { label, check });
      else if (!check) change("label", { images: [view.current], label });
    },

    undone: (images) => view.show(!check && images.length === 1 ? images[0] : undefined),
  };
  return view;
}

function explainGuess(view, open) {
  const { classes, own, learnt, images, doubted, groups, progress, settled, accuracy, notices } = server.state;
  const { path, label, guess, confidence, alternative } = view.card() ?? {};
  const offered = guess && !label;
  const isDone = images && own + server.state.accepted >= images;
  const idle = isDone ? "Every image has a label." : images ? "Looking for the next image…" : "Add photos to the folder.";
  return [
    view.current === undefined && element("h2", {}, idle),
    !classes.some(({ name }) => name) && element("h2", {}, "Name your classes below, one at a time."),
    label && element("h2", { className: "label" }, label),
    offered && element("h2", { className: "guess" }, `${guess}? `, small(`${percent(confidence)}, or ${alternative}`)),
    offered && line(small(`Your examples of ${guess} that are most like it:`)),
    offered && element("div", { className: "reasons" }, ...reasonsOf(view.card())),
    path && !guess && !label && line(learnt < 2 ? "Guesses start once two classes have an example." : "Which class is it?"),
    path &&
      element(
        "div",
        { className: "actions" },
        offered && button(`Yes, ${guess}`, (event) => event.detail < 2 && view.agree(), { className: "primary" }),
        button("← Back", () => view.move("ArrowLeft")),
        button("Later →", () => view.move("ArrowRight")),
      ),
    path && line(small(path)),
    doubted && line(button(`${counted(doubted, "label")} may be wrong`, () => open("Labelled"))),
    groups && line(button(`${counted(groups, "group")} like no class yet`, () => open("Groups"))),
    progress && line(small(progress)),
    accuracy && line(accuracy.figure),
    settled && !accuracy && line(button("Check the accuracy now", () => open("Check"))),
    ...notices.map((notice) => line(small(notice))),
  ];
}

export function queueView(open) {
  const view = oneAtATime({ upcoming: () => server.state.queue, explain: () => explainGuess(view, open), check: false });
  view.agree = () => {
    const { label, guess } = view.card() ?? {};
    if (label || guess) view.give(label || guess);
  };
  view.move = (key) => {
    if (key === "ArrowRight" && view.current !== undefined) view.leave("skip");
    if (key === "ArrowLeft" && view.earlier.length) view.show(view.earlier.pop());
  };
  return view;
}

function explainCheck(view) {
  const { accuracy, progress } = server.state;
  return [
    element("h2", { id: "accuracy" }, accuracy?.figure ?? "How good are the guesses?"),
    line(accuracy?.advice ?? "Thirty checks tell that to about ± 13 points."),
    line(
      view.current === undefined
        ? "There is no image left to check."
        : "This image is a check: it was drawn at random, and its guess is hidden. Give its class, or add one for it. None can be passed over, since that would flatter the figure.",
    ),
    progress && line(small(progress)),
  ];
}

export const checkView = () => oneAtATime({ upcoming: () => server.state.checks, explain: explainCheck, check: true });
