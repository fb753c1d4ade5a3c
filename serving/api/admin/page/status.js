"use strict";
// Everything from the server goes in as text, so it is never read as markup.
const POLL_MS = 3000;
const RECENT_SECONDS = 60; // of decoding
const SOURCES = {
  request: "The request's own text",
  history: "Past replies",
  table: "Token table",
  head: "Drafter: head",
  sibling: "Drafter: sibling",
  model: "Drafter: draft model",
};
const byId = (id) => document.getElementById(id);
const formatNumber = (value) => value?.toLocaleString() ?? "–";
const formatSpeedUp = (value) => (value ? `${value.toFixed(2)}×` : "–");
const formatShare = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
let key = "";
let shownVersions = "";

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function row(className, ...cells) {
  return Object.assign(element("tr", ...cells.map((cell) => element("td", cell))), { className });
}

function showAlert(id, text) {
  Object.assign(byId(id), { textContent: text, hidden: !text });
}

// The speed-up over the last so many seconds of decoding.
function meanSpeedUp(points, mostSeconds) {
  let seconds = 0;
  let plainSeconds = 0;
  for (const point of points.toReversed()) {
    if (seconds >= mostSeconds) break;
    seconds += point.decode_seconds;
    plainSeconds += point.decode_seconds * point.speed_up;
  }
  return plainSeconds / seconds;
}

function describeTrainer(trainer) {
  if (trainer.error) return `The trainer is ${trainer.state}: ${trainer.error}.`;
  if (trainer.waiting_reason) return `The trainer waits for ${trainer.waiting_reason.replaceAll("`", "")}.`;
  return `The trainer is ${trainer.state}, at step ${formatNumber(trainer.steps)}.`;
}

function drawSources({ by_source: accepted, drafted_by_source: drafted, passes, tokens }) {
  const names = Object.keys(drafted).sort((a, b) => (accepted[b] ?? 0) - (accepted[a] ?? 0));
  const sourceRow = (name) => {
    const count = accepted[name] ?? 0;
    const gain = `+${(count / passes).toFixed(2)}`;
    return row("", SOURCES[name] ?? name, gain, formatShare(count, tokens), formatShare(count, drafted[name]));
  };
  const ownRow = row("", "The target's own token", "1.00", formatShare(passes, tokens), "");
  byId("sources").replaceChildren(ownRow, ...names.map(sourceRow));
}

function actionButton(label, method, route) {
  const button = element("button", label);
  button.addEventListener("click", async () => {
    button.disabled = true;
    try {
      await fetchJson(route, method);
      showAlert("refusal", "");
    } catch (error) {
      showAlert("refusal", error.message);
    }
    button.disabled = false;
    refresh();
  });
  return button;
}

function drawVersions(versions) {
  if (JSON.stringify(versions) === shownVersions) return; // new buttons would lose the focus
  shownVersions = JSON.stringify(versions);
  const anyPinned = versions.some((each) => each.fate === "pinned");
  const versionRow = ({ version, kind, time, fate, reason }) => {
    const actions = element("span");
    if (fate === "pinned") actions.append(actionButton("Unpin", "DELETE", `drafters/${version}/pin`));
    else actions.append(actionButton("Pin", "PUT", `drafters/${version}/pin`));
    const isServed = fate === (anyPinned ? "pinned" : "champion");
    if (isServed && !anyPinned) actions.append(actionButton("Roll back", "DELETE", `drafters/${version}/champion`));
    return row(isServed ? "served" : "", `v${version} ${kind}`, formatTime(time), reason ? `${fate}: ${reason}` : fate, actions);
  };
  byId("versions").replaceChildren(...versions.toReversed().map(versionRow));
}

function drawCandidates(candidates) {
  const candidateRow = (candidate) => row(
    candidate.version ? "good" : "",
    formatNumber(candidate.step),
    candidate.kind,
    formatSpeedUp(candidate.candidate_speed_up),
    formatSpeedUp(candidate.champion_speed_up),
    candidate.version ? `became v${candidate.version}` : "declined",
  );
  byId("candidates").replaceChildren(...candidates.slice(-7).toReversed().map(candidateRow));
}

function draw(status, points) {
  const { speculation, trainer } = status;
  const untrained = "sibling" in speculation.drafted_by_source ? "untrained" : "none";
  const figures = {
    "Speed-up since the start": formatSpeedUp(meanSpeedUp(points, Infinity)),
    "Lately": formatSpeedUp(meanSpeedUp(points, RECENT_SECONDS)),
    "Tokens a pass": speculation.passes ? (speculation.tokens / speculation.passes).toFixed(2) : "–",
    "Drafter": status.drafter.version ? `v${status.drafter.version}` : untrained,
    "Running, waiting": `${status.engine.running}, ${status.engine.waiting}`,
    "Traces": formatNumber(status.traces.stored),
  };
  byId("model").textContent = status.model;
  byId("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) => element("div", element("dt", name), element("dd", value))),
  );
  byId("trainer").textContent = describeTrainer(trainer);
  byId("parts").replaceChildren(
    ...Object.entries(status.parts).map(([part, error]) => row(error ? "bad" : "good", part, error ?? "well")),
  );
  drawSources(speculation);
  drawVersions(trainer.versions ?? []);
  drawCandidates(trainer.candidates ?? []);
  byId("quiet").hidden = points.length > 0;
  drawChart(byId("chart"), points);
}

async function fetchJson(route, method = "GET") {
  const reply = await fetch(route, { method, headers: key ? { authorization: `Bearer ${key}` } : {} });
  const content = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(content.error.message), { status: reply.status });
  return content;
}

async function refresh() {
  let problem = "";
  try {
    const answers = await Promise.all([fetchJson("status"), fetchJson("timeline")]);
    byId("login").hidden = true;
    document.querySelector("main").hidden = false;
    draw(...answers);
  } catch (error) {
    if (error.status === 401 || (key && error.status === 403)) byId("login").hidden = false;
    if (!error.status) problem = "The server does not answer.";
    else if (key || error.status !== 401) problem = error.message;
  }
  showAlert("problem", problem);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim().replace(/[^!-~]/g, "?"); // fetch refuses most others in a header
  refresh();
});
(async function poll() {
  await refresh();
  setTimeout(poll, POLL_MS);
})();
