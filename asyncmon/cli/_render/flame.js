// Each state has a graph of its own, as the seconds of many tasks would dwarf those of a thread.
const ROW = 19; // pixels
const MOST_ROWS = 22;
const NARROWEST = 0.001; // of a graph, for a frame to be drawn
const FOUND = "#e77fe0";

// Plotly reads tags in any text.
const inert = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const inSeconds = (time) => `${Number(time.toPrecision(3)).toLocaleString("en")} s`;

function treeOf(rows, names, state) {
  const root = { name: state, seconds: 0, depth: 1, children: new Map() };
  for (const { frames, seconds } of rows) {
    let node = root;
    node.seconds += seconds;
    for (const frame of frames) {
      if (!node.children.has(frame)) {
        const depth = node.depth + 1;
        node.children.set(frame, { name: names[frame], seconds: 0, depth, children: new Map() });
      }
      node = node.children.get(frame);
      node.seconds += seconds;
    }
  }
  return root;
}

function drawFlames(plot, root, colour, isFound) {
  const nodes = [{ ...root, id: "root", parent: "" }];
  for (const node of nodes) {
    for (const [frame, child] of node.children) {
      if (child.seconds < NARROWEST * root.seconds) continue;
      nodes.push({ ...child, id: `${node.id}/${frame}`, parent: node.id });
    }
  }
  const inChildren = new Map();
  for (const { parent, seconds } of nodes) {
    inChildren.set(parent, (inChildren.get(parent) ?? 0) + seconds);
  }
  const depth = Math.min(nodes.at(-1).depth, MOST_ROWS);
  const share = (node) => `${((100 * node.seconds) / root.seconds).toFixed(1)}%`;
  const label = (node) => (node.parent ? node.name : `${node.name}, ${inSeconds(node.seconds)}`);
  const trace = {
    type: "icicle",
    ids: nodes.map((node) => node.id),
    parents: nodes.map((node) => node.parent),
    labels: nodes.map((node) => inert(label(node))),
    values: nodes.map((node) => Math.max(node.seconds - (inChildren.get(node.id) ?? 0), 0)),
    hovertext: nodes.map((node) => `${inert(node.name)}<br>${inSeconds(node.seconds)}, ${share(node)}`),
    hoverinfo: "text",
    level: nodes.some((node) => node.id === plot.data?.[0].level) ? plot.data[0].level : "",
    maxdepth: depth,
    marker: { colors: nodes.map((node) => (isFound(node.name) ? FOUND : colour)), line: { width: 1 } },
    root: { color: colour },
    leaf: { opacity: 1 },
    tiling: { orientation: "v", pad: 0 },
    pathbar: { visible: false },
    textposition: "middle left",
    textfont: { color: "#1d2433", size: 11 },
  };
  const layout = {
    height: (depth + 1) * ROW,
    margin: { l: 0, r: 0, t: 4, b: 4 },
    font: { family: "system-ui, sans-serif" },
    uniformtext: { minsize: 11, mode: "hide" },
    paper_bgcolor: "rgba(0,0,0,0)",
    hoverlabel: { bgcolor: "#1d2433", font: { color: "#fff" } },
  };
  plot.style.height = `${layout.height}px`;
  Plotly.react(plot, [trace], layout, { displayModeBar: false, responsive: true });
}

for (const figure of document.querySelectorAll(".flame")) {
  const holder = figure.querySelector(".flames");
  const { names, rows, colours } = JSON.parse(holder.dataset.stacks);
  const plots = new Map();
  for (const state in colours) plots.set(state, holder.appendChild(document.createElement("div")));

  const redraw = () => {
    const menus = [...figure.querySelectorAll("select")].filter((menu) => menu.selectedIndex > 0);
    const chosen = rows.filter((row) => menus.every((menu) => row[menu.name] === menu.value));
    const wanted = figure.querySelector("input").value.trim().toLowerCase();
    const isFound = (name) => wanted !== "" && name.toLowerCase().includes(wanted);
    const found = [];
    for (const [state, plot] of plots) {
      const own = chosen.filter((row) => row.state === state);
      plot.hidden = own.length === 0;
      if (plot.hidden) continue;
      const root = treeOf(own, names, state);
      drawFlames(plot, root, colours[state], isFound);
      const matching = own.filter((row) => row.frames.some((frame) => isFound(names[frame])));
      const seconds = matching.reduce((sum, row) => sum + row.seconds, 0);
      if (seconds) found.push(`${((100 * seconds) / root.seconds).toFixed(1)}% of ${state}`);
    }
    const nothing = chosen.length ? wanted && "No such frame" : "No samples";
    figure.querySelector("output").textContent = found.join(", ") || nothing;
  };
  figure.querySelector(".controls").addEventListener("input", redraw);
  redraw();
}
