// The map of one tensor. It is a canvas, and the lists are cut short, so that thousands of ranks cost little.
// Names are only ever assigned as text.
"use strict";
(() => {
  const byId = (id) => document.getElementById(id);
  if (!byId("data")) return;
  const { ranks, tensors, maps } = JSON.parse(byId("data").textContent);
  const [canvas, chooser, caption] = ["canvas", "tensor", "caption"].map(byId);
  const MOST_OPTIONS = 2000, MOST_ROWS = 200;
  let drawn = [];

  const colour = (rank) => `hsl(${(212 + rank * 137.508) % 360} 55% 72%)`;
  const range = (piece) => `[${piece.start.map((low, axis) => `${low}:${piece.stop[axis]}`).join(", ")}]`;

  function addRow(...cells) {
    const row = byId("pieces").insertRow();
    for (const cell of cells) row.insertCell().textContent = cell;
  }

  function draw() {
    const scale = window.devicePixelRatio, width = canvas.clientWidth, height = canvas.clientHeight;
    Object.assign(canvas, { width: width * scale, height: height * scale });
    byId("pieces").replaceChildren();
    drawn = [];
    if (!chooser.value) return void (caption.textContent = "No tensor matches.");

    const [, dtype, shape, map] = tensors[chooser.value];
    const wanted = byId("rank").value.trim();
    const pieces = maps[map].map(([rank, replica, ...corners]) => ({
      rank, replica, start: corners.slice(0, shape.length), stop: corners.slice(shape.length),
      found: !wanted || ` ${ranks[rank]} `.replaceAll(",", " ").includes(` ${wanted.replaceAll(",", " ")} `),
    }));
    // Of more than two axes, show those that are cut most.
    const cuts = shape.map((_, axis) => new Set(pieces.map((piece) => piece.start[axis])).size);
    const axes = [...shape.keys()].sort((a, b) => cuts[b] - cuts[a]).slice(0, 2).sort((a, b) => a - b);
    const [across, down] = axes;
    const extent = (piece, axis, length) =>
      axis === undefined ? [0, length] : [piece.start[axis], piece.stop[axis]].map((n) => (n / shape[axis]) * length);

    const pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    Object.assign(pen, { font: "12px system-ui", textAlign: "center", textBaseline: "middle", strokeStyle: "#fff" });
    // Owners are drawn over replicas, and the rank that was asked for over both.
    for (const piece of [...pieces].sort((a, b) => a.found - b.found || b.replica - a.replica)) {
      const [left, right] = extent(piece, across, width), [top, bottom] = extent(piece, down, height);
      const least = wanted && piece.found ? 3 : 1;
      const w = Math.max(right - left, least), h = Math.max(bottom - top, least), name = ranks[piece.rank];
      pen.fillStyle = piece.found ? colour(piece.rank) : "#dfe2e8";
      pen.fillRect(left, top, w, h);
      if (w > 4 && h > 4) pen.strokeRect(left, top, w, h);
      pen.fillStyle = "#1d2330";
      if (w > 30 && h > 14 && pen.measureText(name).width < w - 6) pen.fillText(name, left + w / 2, top + h / 2);
      drawn.push({ piece, left, top, w, h });
    }

    const found = pieces.filter((piece) => piece.found);
    for (const piece of found.slice(0, MOST_ROWS)) addRow(ranks[piece.rank], range(piece), piece.replica ? "replica" : "");
    if (found.length > MOST_ROWS) addRow(`and ${found.length - MOST_ROWS} more`, "find a rank to see its own", "");
    const holders = new Set(pieces.map((piece) => piece.rank)).size;
    const directions = axes.map((axis, n) => ` Axis ${axis} runs ${["across", "down"][n]}.`).join("");
    const hidden = cuts.filter((count) => count > 1).length > 2 ? " Further axes are cut too: see the list." : "";
    caption.textContent = `${dtype} [${shape.join(", ")}]; pieces: ${pieces.length}; ranks: ${holders}.${directions}${hidden}`;
  }

  function list() {
    const text = byId("search").value.toLowerCase();
    const matching = [...tensors.keys()].filter((n) => tensors[n][0].toLowerCase().includes(text));
    const shown = matching.slice(0, MOST_OPTIONS), pieces = (n) => maps[tensors[n][3]].length;
    chooser.replaceChildren(...shown.map((n) => new Option(tensors[n][0], n)));
    if (matching.length > shown.length) chooser.add(new Option(`and ${matching.length - shown.length} more; filter them`, ""));
    if (shown.length) chooser.value = shown.reduce((best, n) => (pieces(n) > pieces(best) ? n : best));
    draw();
  }

  canvas.addEventListener("mousemove", ({ offsetX: x, offsetY: y }) => {
    const hit = drawn.findLast(({ left, top, w, h }) => x >= left && x < left + w && y >= top && y < top + h);
    canvas.title = hit ? `${ranks[hit.piece.rank]} ${range(hit.piece)}` : "";
  });
  byId("search").addEventListener("input", list);
  byId("rank").addEventListener("input", draw);
  chooser.addEventListener("change", draw);
  window.addEventListener("resize", draw);
  list();
})();
