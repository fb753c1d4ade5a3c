"use strict";
// Draws /admin/timeline into an SVG element.
const IDLE_SECONDS = 20; // a longer gap between two points breaks the line

const formatTime = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "short" });

function splitAtIdleTimes(points) {
  const runs = [];
  points.forEach((point, i) => {
    if (i === 0 || point.time - points[i - 1].until > IDLE_SECONDS) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

function drawChart(chart, points) {
  const add = (tag, attributes, text = "") => {
    const node = chart.appendChild(document.createElementNS(chart.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
  };
  chart.replaceChildren();
  chart.toggleAttribute("hidden", !points.length);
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
  for (const run of splitAtIdleTimes(points)) {
    add("polyline", { points: run.map((point) => `${x(point.time)},${y(point.speed_up)}`).join(" ") });
    add("circle", { cx: x(run.at(-1).time), cy: y(run.at(-1).speed_up), r: 3 });
  }
  add("text", { x: left, y: bottom + 17 }, formatTime(first));
  add("text", { x: right, y: bottom + 17, "text-anchor": "end" }, formatTime(last));
}
