// This script draws the JSON of page_data.py. Whatever comes from the job is only ever set as text.
"use strict";

const HEALTHS = ["working", "idle", "starting", "slow", "paused", "stuck", "dead"];
const drawn = new Map();
let latest = null;
let chosen = null;

const byId = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Redraws an element only if its items have changed, so that a selection of text survives.
function fill(id, items, draw, whenEmpty) {
  const key = JSON.stringify(items);
  if (drawn.get(id) === key) return;
  drawn.set(id, key);
  const nothing = whenEmpty ? [make("span", "quiet", whenEmpty)] : [];
  byId(id).replaceChildren(...(items.length ? items.map(draw) : nothing));
}

function drawMesh(mesh) {
  const dense = mesh.cells.length > 128;
  const grid = make("div", dense ? "grid dense" : "grid");
  const columns = dense ? 64 : Math.min(mesh.width, 16);
  grid.style.gridTemplateColumns = `repeat(${columns}, max-content)`;
  for (const cell of mesh.cells) {
    const button = grid.appendChild(make("button", `cell ${cell.health}`, cell.rank));
    button.title = cell.text;
    button.onclick = () => {
      chosen = [mesh.name, cell.rank];
      drawChosen();
    };
  }
  return make("div", "", make("b", "", mesh.name), make("span", "quiet", ` ${mesh.sizes}`), grid);
}

function drawChosen() {
  const cell = chosen && latest.meshes.find((mesh) => mesh.name === chosen[0])?.cells[chosen[1]];
  Object.assign(byId("chosen"), { hidden: !cell, textContent: cell?.text });
}

const rounded = (number) => String(Number(number.toPrecision(3)));

function drawCurve(run) {
  const [left, right, top, bottom] = [44, 552, 8, 132];
  const losses = run.losses.map(([, loss]) => loss);
  const [least, most] = [Math.min(...losses), Math.max(...losses)];
  const [first, last] = [run.losses[0][0], run.losses.at(-1)[0]];
  const x = (step) => left + ((right - left) * (step - first)) / (last - first || 1);
  const y = (loss) => bottom - ((bottom - top) * (loss - least)) / (most - least || 1);
  const chart = shape("svg", { viewBox: "0 0 560 152", role: "img", "aria-label": "Loss by step" });
  for (const loss of [least, (least + most) / 2, most]) {
    chart.append(shape("line", { class: "rule", x1: left, x2: right, y1: y(loss), y2: y(loss) }));
    chart.append(shape("text", { x: left - 6, y: y(loss) + 4, "text-anchor": "end" }, rounded(loss)));
  }
  chart.append(shape("text", { x: left, y: 148 }, `step ${first}`));
  chart.append(shape("text", { x: right, y: 148, "text-anchor": "end" }, last));
  for (const { step, text } of run.failures.filter(({ step }) => step >= first && step <= last)) {
    const place = { class: "failure", x1: x(step), x2: x(step), y1: top, y2: bottom };
    chart.append(shape("line", place, shape("title", {}, text)));
  }
  const points = run.losses.map(([step, loss]) => `${x(step)},${y(loss)}`).join(" ");
  chart.append(shape("polyline", { class: "curve", points }));
  return chart;
}

function drawRun(run) {
  const figures = {
    step: run.step.toLocaleString(),
    loss: run.losses.length ? rounded(run.losses.at(-1)[1]) : "none",
    goodput: `${(100 * run.goodput).toFixed(1)}%`,
    replicas: run.replicas,
    failures: run.failures.length,
  };
  const drawFigure = ([name, value]) => make("div", "", make("span", "quiet", name), make("b", "", value));
  const hint = make("p", "quiet", "A trainer's steps, or step.record(loss=...), draw a curve here.");
  const row = make("div", "figures", ...Object.entries(figures).map(drawFigure));
  return make("div", "", row, run.losses.length ? drawCurve(run) : hint);
}

function drawFailures() {
  const opened = new Set([...byId("failures").querySelectorAll("[open] pre")].map((pre) => pre.textContent));
  const drawOne = ({ when, text, report }) => {
    const summary = make("summary", "", make("span", "quiet", `${when} `), text);
    return Object.assign(make("details", "", summary, make("pre", "", report)), { open: opened.has(report) });
  };
  fill("failures", latest.failures, drawOne, "None.");
}

function drawLogs() {
  const box = byId("logs");
  const follows = box.scrollTop + box.clientHeight >= box.scrollHeight - 8;
  const wanted = latest.logs.filter(([who, , text]) => `[${who}] ${text}`.includes(byId("filter").value));
  const drawOne = ([who, isError, text]) => make("div", isError ? "error" : "", make("span", "quiet", `[${who}] `), text);
  fill("logs", wanted, drawOne, "Nothing.");
  if (follows) box.scrollTop = box.scrollHeight;
}

function setVerdict(className, textContent) {
  Object.assign(byId("verdict"), { className, textContent });
}

function draw() {
  const count = latest.problems.length;
  document.title = `${latest.title} · monarch`;
  byId("title").textContent = latest.title;
  byId("headline").textContent = latest.headline;
  setVerdict(count ? "stuck" : "working", count ? `${count} problem${count > 1 ? "s" : ""}` : "healthy");
  fill("problems", latest.problems, (text) => make("li", "", text));
  fill("meshes", latest.meshes, drawMesh);
  byId("training-section").hidden = !latest.training.length;
  fill("training", latest.training, drawRun);
  fill("actors", latest.actors, (row) => make("tr", "", ...row.map((cell) => make("td", "", cell))));
  drawChosen();
  drawFailures();
  drawLogs();
}

async function refresh() {
  try {
    latest = await (await fetch("view")).json();
  } catch {
    return setVerdict("stopped", "the job or its dashboard has ended");
  } finally {
    setTimeout(refresh, 1000);
  }
  draw();
}

fill("legend", HEALTHS, (health) => make("span", "", make("i", health), health));
byId("filter").oninput = drawLogs;
refresh();
