// The training curves: a small chart for each metric, with a line for each run.

const PLOT = { width: 300, height: 142, left: 46, right: 288, top: 8, bottom: 120 };
const FEW_POINTS = 30; // up to here, each gets a dot
const STRIPE = 5; // the width for which each of several equal lines is on top
const DIGITS = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 4,
  maximumFractionDigits: 1,
  roundingPriority: "morePrecision",
});

// Round values that cover [low, high].
function ticks(low, high, intervals, smallest = 0) {
  const rough = Math.max((high - low) / intervals, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * (1 - 1e-9));
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);

function valueRange(chart, values) {
  const [low, high] = extent(values);
  if (high - low > 1e-3 * Math.abs(high)) return [low, high];
  return chart.percent || !high ? [0, 1] : extent([0, 2 * high]); // a flat line gives no scale of its own
}

// Four significant digits, or more where that would round a whole number.
function valueText(chart, value) {
  if (chart.percent) return `${DIGITS.format(100 * value)}%`;
  const isExtreme = value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e9);
  return isExtreme ? Number(value.toPrecision(4)).toExponential() : DIGITS.format(value);
}

// An exponential moving average, corrected so that its start is not pulled towards 0.
function smoothed(points, weight) {
  let sum = 0;
  let mass = 0;
  return points.map(([step, value]) => {
    [sum, mass] = [weight * sum + value, weight * mass + 1];
    return [step, sum / mass];
  });
}

function axes(chart) {
  const points = chart.series.flat();
  const steps = [0, Math.max(1, extent(points.map(([step]) => step))[1])];
  const values = ticks(...valueRange(chart, points.map(([, value]) => value)), 4);
  const x = scale(...steps, PLOT.left, PLOT.right);
  const y = scale(values[0], values.at(-1), PLOT.bottom, PLOT.top);
  const marks = [
    ...values.flatMap((value) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
      svg("text", { x: PLOT.left - 7, y: y(value) + 3.5, "text-anchor": "end" }, valueText(chart, value)),
    ]),
    ...ticks(...steps, 5, 1)
      .filter((step) => step <= steps[1])
      .map((step) => svg("text", { x: x(step), y: PLOT.bottom + 16, "text-anchor": "middle" }, step)),
  ];
  return { x, y, marks };
}

// Every line is drawn whole, and then again within vertical stripes of its own. So a line alone looks
// solid, and lines that coincide take turns.
function runLines(id, lines, { x, y }) {
  const path = (points, attributes) =>
    svg("polyline", { ...attributes, points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") });
  const whole = lines.map(({ run, raw, points }) =>
    svg("g", { class: runClass(run) }, raw && path(raw, { class: "raw" }), path(points, { class: "line" })),
  );
  const striped = lines.slice(0, -1).map(({ run, points }, turn) => {
    let stripes = "";
    for (let at = turn * STRIPE; at < PLOT.width; at += lines.length * STRIPE) {
      stripes += `M${at},0h${STRIPE}v${PLOT.height}h${-STRIPE}z`;
    }
    const clip = svg("clipPath", { id: `${id}-${run}` }, svg("path", { d: stripes }));
    return svg("g", { class: runClass(run) }, clip, path(points, { "clip-path": `url(#${clip.id})` }));
  });
  return [...whole, ...striped];
}

// A dot grows for each later one that covers it, so equal values show as rings.
function runDots(lines, { x, y }) {
  const dots = lines.flatMap(({ run, raw, points }) =>
    raw || points.length > FEW_POINTS ? [] : points.map(([step, value]) => ({ run, cx: x(step), cy: y(value) })),
  );
  return dots.map(({ run, cx, cy }) => {
    const covering = dots.filter((dot) => dot.run > run && Math.hypot(dot.cx - cx, dot.cy - cy) < 1.5);
    return svg("circle", { class: runClass(run), cx, cy, r: 2.2 * Math.sqrt(1 + 1.5 * covering.length) });
  });
}

// Lets a mouse, a finger or the keyboard choose one of `steps`. `read` gets it, or nothing for the latest.
function chooseSteps(plot, steps, x, read) {
  const last = steps.length - 1;
  let chosen = last;
  const choose = (index) => read(steps[(chosen = Math.max(0, Math.min(last, index)))]);
  plot.onpointerdown = plot.onpointermove = (event) => {
    const box = plot.getBoundingClientRect();
    const distance = (step) => Math.abs(x(step) - ((event.clientX - box.left) / box.width) * PLOT.width);
    choose(steps.indexOf(steps.reduce((a, b) => (distance(b) < distance(a) ? b : a))));
  };
  plot.onkeydown = (event) => {
    const moves = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10 };
    const move = { ...moves, Home: -last, End: last }[event.key];
    if (move === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    choose(chosen + move);
  };
  plot.onfocus = () => choose(chosen);
  plot.onblur = () => read();
  // A finger leaves as soon as it lifts, and its value must stay to be read.
  plot.onpointerleave = (event) => {
    if (event.pointerType === "mouse" && document.activeElement !== plot) read();
  };
}

function drawChart(chart, smoothing) {
  const [id, frame] = [`${chart.phase}-${chart.metric}`, axes(chart)];
  const lines = chart.series.flatMap((logged, run) => {
    if (!logged.length) return [];
    const isSmoothed = smoothing > 0 && chart.phase !== "eval" && logged.length > 1;
    return isSmoothed ? { run, raw: logged, points: smoothed(logged, smoothing) } : { run, points: logged };
  });
  const steps = [...new Set(chart.series.flat().map(([step]) => step))].sort((a, b) => a - b);
  const cursor = svg("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom });
  const slider = { role: "slider", tabindex: 0, "aria-valuemin": steps[0], "aria-valuemax": steps.at(-1) };
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, "aria-label": chart.title, ...slider },
    ...frame.marks,
    cursor,
    ...runLines(id, lines, frame),
    ...runDots(lines, frame),
  );
  const legend = html("div", { class: "legend" });

  // Each run's name and its logged value at `step`, or without one its latest.
  function read(step) {
    const label = step === undefined ? "latest" : `step ${step}`;
    const values = lines.map(({ run }) => {
      const point = chart.series[run].findLast(([at]) => step === undefined || at === step);
      return [run, point ? valueText(chart, point[1]) : "none"];
    });
    const entry = ([run, text]) =>
      html("div", { class: runClass(run) }, html("span", {}, DATA.runs[run]), html("b", {}, text));
    refill(legend, html("small", {}, label), ...values.map(entry));
    const [at, spoken] = [step ?? steps.at(-1), values.map(([run, text]) => `${DATA.runs[run]} ${text}`)];
    filled(cursor, { x1: frame.x(at), x2: frame.x(at), visibility: step === undefined ? "hidden" : "visible" });
    filled(plot, { "aria-valuenow": at, "aria-valuetext": `${label}: ${spoken.join(", ")}` });
  }

  chooseSteps(plot, steps, frame.x, read);
  read();
  const caption = html("figcaption", {}, html("b", {}, chart.title), html("small", {}, chart.meaning));
  return html("figure", { class: "card", id }, caption, plot, legend);
}

if (DATA.charts.length) {
  const slider = byId("smoothing");
  slider.oninput = () => refill(byId("charts"), ...DATA.charts.map((chart) => drawChart(chart, Number(slider.value))));
  slider.oninput();
}
