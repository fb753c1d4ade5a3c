"use strict";
// Everything from the server goes in through textContent, so it is never read as markup.
const POLL_MS = 3000;
const byId = (id) => document.getElementById(id);
const formatTime = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
const formatNumber = (value) => value?.toLocaleString() ?? "–";
let key = "";

function element(tag, text, ...children) {
  const node = Object.assign(document.createElement(tag), { textContent: text });
  node.append(...children);
  return node;
}

function row(className, ...cells) {
  return Object.assign(element("tr", "", ...cells.map((cell) => element("td", cell))), { className });
}

function drawChart(points) {
  const chart = byId("chart");
  const add = (tag, attributes, text = "") => {
    const node = chart.appendChild(document.createElementNS(chart.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
  };
  chart.replaceChildren();
  chart.toggleAttribute("hidden", !points.length);
  byId("quiet").hidden = points.length > 0;
  if (!points.length) return;
  const [left, right] = [32, chart.clientWidth - 30];
  const [top, bottom] = [16, chart.clientHeight - 22];
  const [first, last] = [points[0].time, points.at(-1).time];
  const maxSpeedUp = Math.ceil(Math.max(2, ...points.map((point) => point.speed_up)));
  const x = (time) => left + ((time - first) / (last - first || 1)) * (right - left);
  const y = (value) => bottom - (value / maxSpeedUp) * (bottom - top);
  for (let level = 0; level <= maxSpeedUp; level += Math.ceil(maxSpeedUp / 6)) {
    add("line", { x1: left, x2: right, y1: y(level), y2: y(level) });
    add("text", { x: 0, y: y(level) + 4 }, `${level}×`);
  }
  points.forEach((point, i) => {
    if (i === 0 || point.version === points[i - 1].version) return;
    add("line", { x1: x(point.time), x2: x(point.time), y1: top, y2: bottom, class: "swap" });
    add("text", { x: x(point.time), y: top - 4, "text-anchor": "middle" }, point.version ? `v${point.version}` : "none");
  });
  add("polyline", { points: points.map((point) => `${x(point.time)},${y(point.speed_up)}`).join(" ") });
  add("circle", { cx: x(last), cy: y(points.at(-1).speed_up), r: 3 });
  add("text", { x: left, y: bottom + 17 }, formatTime(first));
  add("text", { x: right, y: bottom + 17, "text-anchor": "end" }, formatTime(last));
}

function draw(status, points) {
  const latest = points.at(-1);
  const figures = {
    "Speed-up": latest ? `${latest.speed_up.toFixed(2)}×` : "–",
    "Tokens a pass": latest?.tokens_per_pass.toFixed(2) ?? "–",
    "Drafter": status.drafter.version ? `v${status.drafter.version}` : "none",
    "Running, waiting": `${status.engine.running}, ${status.engine.waiting}`,
    "Traces": formatNumber(status.traces.stored),
    "Trainer": status.trainer.state + (status.trainer.waiting_for ? ` (${status.trainer.waiting_for.replace("_", "-")})` : ""),
  };
  byId("model").textContent = status.model;
  byId("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) => element("div", "", element("dt", name), element("dd", value))),
  );
  byId("parts").replaceChildren(
    ...Object.entries(status.parts).map(([part, error]) => row(error ? "bad" : "good", part, error ?? "well")),
  );
  byId("candidates").replaceChildren(
    ...(status.trainer.candidates ?? []).slice(-6).reverse().map((candidate) => row(
      candidate.version ? "good" : "",
      new Date(candidate.time * 1000).toLocaleTimeString([], { timeStyle: "short" }),
      formatNumber(candidate.step),
      candidate.candidate_tokens_per_pass.toFixed(2),
      candidate.champion_tokens_per_pass.toFixed(2),
      candidate.version ? `promoted: v${candidate.version}` : "declined",
    )),
  );
  drawChart(points);
}

async function fetchJson(route) {
  const reply = await fetch(route, { headers: key ? { authorization: `Bearer ${key}` } : {} });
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
  Object.assign(byId("problem"), { textContent: problem, hidden: !problem });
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
