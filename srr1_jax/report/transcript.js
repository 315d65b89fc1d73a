// One episode in full: its text, formatted or raw, and its reward.

const BLOCK = /<(think|query|search|documents_refine|answer)>([^]*?)<\/\1>/;

const signed = (value) => (value < 0 ? "" : "+") + value.toFixed(2);
const block = (kind, label, ...content) =>
  html("div", { class: `block ${kind}` }, html("small", {}, label), html("div", {}, ...content));

// Closed tags become labelled blocks. Whatever else the policy wrote is shown as it is.
function policyBlocks(text) {
  const parts = text.split(BLOCK); // loose text, then (tag, content, loose text) for each block
  return parts.flatMap((part, index) => {
    if (index % 3 === 1) return block(part, part.replace("documents_", ""), parts[index + 1].trim());
    return index % 3 === 0 && part.trim() ? block("loose", "text", part.trim()) : [];
  });
}

// What became of the documents in segment `index`; nothing if they stayed in the context.
function fate(e, index) {
  if (e.dropped?.includes(index)) return "dropped";
  if (!e.segments.slice(index).some(({ source }) => source === "policy")) return "never read";
  return e.dropped ? "" : "not recorded if they stayed";
}

function documentsBlock(e, index, raw) {
  const what = fate(e, index);
  const passages = e.segments[index].passages.map(({ title, text }) =>
    html("p", {}, html(what === "dropped" ? "del" : "span", {}, html("b", {}, title), title && " ", text)),
  );
  const label = what ? `documents, ${what}` : "documents";
  return block(raw ? "documents raw" : "documents", label, ...(passages.length ? passages : ["(no passages)"]));
}

function segmentBlocks(e, index, raw) {
  const { source, text } = e.segments[index];
  if (source === "retriever") return documentsBlock(e, index, raw);
  if (raw) return block(`raw ${source}`, source, html("span", {}, text));
  return source === "policy" ? policyBlocks(text) : block("notice", "notice", text.trim());
}

function rewardTable(e) {
  const row = (reason, amount, attributes = {}) =>
    html("tr", attributes, html("td", {}, reason), html("td", { class: "number" }, amount));
  const terms = e.terms.map(([reason, amount]) => row(reason, amount === null ? "" : signed(amount)));
  return html(
    "table",
    { class: "reward" },
    ...terms,
    row("Reward", e.reward.toFixed(2), { class: "mean" }),
    e.advantage !== null && row("Advantage within its group", signed(e.advantage)),
  );
}

function transcript(e, raw) {
  const gates = Object.entries({ F: e.format, D: e.retrieved, R: e.refined }).filter(([, is]) => is !== undefined);
  const facts = [
    ...gates.map(([name, is]) => `${name} = ${Number(is)}`),
    `${e.sampled_tokens} sampled tokens`,
    `${e.input_tokens} input tokens`,
    ...(raw ? [e.place] : []),
  ];
  const scores = html("small", {}, `  EM ${e.em} · F1 ${e.f1.toFixed(2)}`);
  return [
    html("p", {}, facts.join(" · ")),
    e.fault !== "" && html("p", { class: "note fault" }, e.fault),
    ...e.segments.flatMap((_, index) => segmentBlocks(e, index, raw)),
    e.truncated && block("notice", "cut off", `${e.limit ?? "A limit"} ended the episode here.`),
    html("hr"),
    block("verdict", "prediction", e.prediction || "(none)", scores),
    block("verdict", "gold", e.answers.join("  |  ")),
    block("verdict", "reward", rewardTable(e)),
  ];
}

// The episodes of a group in columns, with `chosen` marked.
function sideBySide(group, chosen, raw) {
  const column = (e, index) => {
    const advantage = e.advantage !== null && html("small", {}, ` · advantage ${signed(e.advantage)}`);
    const heading = html("h4", {}, `#${index + 1}: reward ${e.reward.toFixed(2)}`, advantage);
    return html("section", { class: "card", "aria-current": e === chosen }, heading, ...transcript(e, raw));
  };
  return html("div", { class: "group" }, ...group.map(column));
}
