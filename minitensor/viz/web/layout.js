// Picks the part of a graph to draw, has dagre place it, and routes the edges.
//
// Boxes lie in ranks of one height. An edge runs straight down through a rank, in the room that
// dagre has kept for it, and bends only between ranks. So it never passes behind a box.

const BOX = { width: 184, height: 50 }, RANK_GAP = 48, CHARACTER = 6.65, BOLD_CHARACTER = 7.3;
const MOST_READERS = 6, MOST_INPUTS = 48;
// How far a change of direction counts: up to a reader's other inputs, or down to an input's other readers.
const TURN_COST = { "-1": 3, 1: 8 };

// About `most` nodes around `centre`, with all its inputs. Ancestors and descendants come first.
function neighbourhood(pass, centre, most) {
  const isBox = node => node.kind !== "constant" || node === centre || !node.readers.length;
  const boxes = pass.nodes.filter(isBox);
  if (boxes.length <= 2 * most) return new Set(boxes);
  const found = new Set(centre.sources.filter(isBox).slice(0, MOST_INPUTS)), seen = new Set();
  const byDistance = [[[centre, 0]]];
  for (let distance = 0; distance < byDistance.length; distance++) {
    for (const [node, direction] of byDistance[distance] ?? []) {
      if (seen.has(node) || (found.size >= most && distance > 1)) continue;
      seen.add(node);
      found.add(node);
      const reach = (others, way) => {
        const at = distance + (way === -direction ? TURN_COST[way] : 1);
        (byDistance[at] ??= []).push(...others.slice(0, MOST_READERS).map(other => [other, way]));
      };
      reach(node.sources.filter(isBox), -1);
      reach(node.readers, 1);
    }
  }
  return found;
}

// Gives { boxes, edges, boxOf, width, height }. The edge of a constant, or of another input that
// is not drawn, has no `from`.
function layOut(shown) {
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  graph.setGraph({ ranksep: RANK_GAP, nodesep: 18, edgesep: 12, marginx: 24, marginy: 36 });
  const edges = [], boxOf = new Map();
  const nodes = [...shown].sort((a, b) => a.id - b.id);
  for (const node of nodes) {
    const width = clamp(node.op.length * BOLD_CHARACTER + 20, BOX.width, 330);
    boxOf.set(node, { node, width, height: BOX.height, key: `${node.id}`, inputs: [], outputs: [] });
    graph.setNode(`${node.id}`, boxOf.get(node));
  }
  for (const node of nodes) {
    const to = boxOf.get(node);
    for (const [operand, source] of node.sources.entries()) {
      const from = boxOf.get(source), edge = { from, to, source, operand, route: {} };
      to.inputs.push(edge);
      edges.push(edge);
      from?.outputs.push(edge);
      if (from) graph.setEdge(from.key, to.key, edge.route, `${operand}`);
    }
  }
  dagre.layout(graph);
  const boxes = [...boxOf.values()], ranks = new Set(boxes.map(box => box.y));
  for (const edge of edges) edge.through = (edge.route.points ?? []).slice(1, -1).filter(point => ranks.has(point.y));
  // First operands read best on the left, and the mirror image is as good a layout.
  const turns = boxes.filter(({ inputs }) => inputs[0]?.from && inputs[1]?.from);
  if (sum(turns, ({ inputs }) => Math.sign(arrival(inputs[0]) - arrival(inputs[1]))) > 0) {
    for (const point of [...boxes, ...edges.flatMap(edge => edge.through)]) point.x = graph.graph().width - point.x;
  }
  for (const box of boxes) placePorts(box, shown);
  for (const edge of edges.filter(edge => edge.from)) edge.path = pathOf(edge);
  return { boxes, edges, boxOf, width: graph.graph().width, height: graph.graph().height };
}

const arrival = edge => (edge.through.at(-1) ?? edge.from).x;

// Spreads the ends of a box's edges along its top and bottom, in the order in which they come.
function placePorts(box, shown) {
  const spread = (ends, towards, side) => ends.sort((a, b) => towards(a) - towards(b))
    .forEach((end, at) => { end[side] = box.x + box.width * ((at + 1) / (ends.length + 1) - 0.5); });
  const hidden = box.inputs.filter(edge => !edge.from);
  box.stubs = hidden.length > 4 ? [{ count: hidden.length }] : hidden;
  box.ports = [...box.inputs.filter(edge => edge.from), ...box.stubs];
  // A stub goes to the side from which no edge comes, so that none crosses its label.
  const drawn = box.ports.filter(edge => edge.from);
  const side = sum(drawn, edge => arrival(edge) - box.x) > 1 ? -1e9 : 1e9;
  spread(box.ports, edge => (edge.from ? arrival(edge) : side), "end");
  const count = box.node.readers.filter(reader => !shown.has(reader)).length;
  box.unread = count ? { count } : null;
  box.isWhole = !count && hidden.every(edge => edge.source.kind === "constant");
  spread([...box.outputs, ...(count ? [box.unread] : [])], edge => (edge.through?.[0] ?? edge.to ?? box).x, "start");
}

function pathOf({ from, to, through, start, end }) {
  const half = BOX.height / 2;
  let [x, y] = [start, from.y + half], path = `M${x} ${y}`;
  for (const point of [...through, { x: end, y: to.y }]) {
    const top = point.y - half, bottom = point.y === to.y ? top - 5 : point.y + half, middle = (y + top - 8) / 2;
    path += `C${x} ${middle} ${point.x} ${middle} ${point.x} ${top - 8}V${bottom}`;
    [x, y] = [point.x, bottom];
  }
  return path;
}
