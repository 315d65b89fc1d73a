// The episode browser: filters, a paged list, and the chosen episode or its group.
// All that it shows follows from the address's fragment, so Back, Reload and a copied link agree.

const PAGE = 25;
// F, D and R are the parts that the curves average, so a filter's count agrees with its curve.
const OUTCOMES = {
  right: ["Exact match", (e) => e.em === 1],
  wrong: ["No exact match", (e) => e.em < 1],
  malformed: ["F = 0: malformed", (e) => e.format === false],
  missed: ["D = 0: search missed, or a wrong yes/no", (e) => e.retrieved === false],
  unrefined: ["R = 0: no answer in the refinement", (e) => e.refined === false],
  lost: ["D = 1, R = 0: found, then lost", (e) => e.retrieved && e.refined === false],
  sound: ["F = D = R = 1", (e) => e.format && e.retrieved && e.refined],
  cut: ["Cut off", (e) => e.truncated],
};
const FACETS = {
  Run: (e) => DATA.runs[e.run],
  Split: (e) => e.split,
  Method: (e) => e.method,
  Data: (e) => e.dataset,
  Step: (e) => e.step,
  Searches: (e) => e.searches,
};
const ORDERS = {
  "": ["As saved", () => 0],
  highest: ["Highest reward", (a, b) => b.reward - a.reward],
  lowest: ["Lowest reward", (a, b) => a.reward - b.reward],
  longest: ["Longest response", (a, b) => b.sampled_tokens - a.sampled_tokens],
};
const GROUPS = Map.groupBy(DATA.episodes, (e) => e.group);

let choices = new URLSearchParams(); // those of the address that is shown

// The address with some choices changed. An empty one is left out.
function address(changes) {
  const changed = Object.entries({ ...Object.fromEntries(choices), ...changes });
  return `#episodes?${new URLSearchParams(changed.filter(([, value]) => value))}`;
}

function go(changes, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", address(changes));
  showAddress();
}

// A link that can be copied, and that shows its episode at once when followed.
function episodeLink(e, attributes, ...children) {
  const link = html("a", { ...attributes, href: address({ episode: e.key }) }, ...children);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go({ episode: e.key }, choices.get("episode") === e.key);
  };
  return link;
}

function origin(e) {
  const group = GROUPS.get(e.group);
  const parts = [
    DATA.runs.length > 1 && DATA.runs[e.run],
    e.method,
    e.dataset ?? `step ${e.step}`,
    e.split === "before RL" && e.split,
    group.length > 1 && `#${group.indexOf(e) + 1} of ${group.length}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function showEpisode(e) {
  const group = GROUPS.get(e.group);
  const [raw, asGroup] = [choices.has("raw"), choices.has("group") && group.length > 1];
  const toggle = (name, label) => {
    const button = html("button", { id: `show-${name}`, "aria-pressed": choices.has(name) }, label);
    button.onclick = () => go({ episode: e.key, [name]: choices.has(name) ? "" : "1" });
    return button;
  };
  const views = [
    toggle("raw", "Raw text"),
    group.length > 1 && toggle("group", `Its group of ${group.length}, side by side`),
    episodeLink(e, { id: "link" }, "Link to this episode"),
  ];
  refill(
    byId("episode"),
    html("h3", {}, e.question),
    html("p", {}, `${origin(e)} · id ${e.id}`),
    html("div", { class: "views" }, ...views),
    ...(asGroup ? [sideBySide(group, e, raw)] : transcript(e, raw)),
  );
}

function listItem(e, chosen) {
  return episodeLink(
    e,
    { id: `item-${e.key}`, class: `item ${runClass(e.run)}`, "aria-current": e === chosen },
    html("span", {}, e.question),
    html("b", { class: e.em ? "right" : "", title: "Reward; green for an exact match" }, e.reward.toFixed(2)),
    html("small", {}, origin(e)),
  );
}

// The page of the list that holds `chosen`.
function showList(matches, chosen) {
  const start = PAGE * Math.floor(Math.max(0, matches.indexOf(chosen)) / PAGE);
  const [list, shown] = [byId("list"), matches.slice(start, start + PAGE)];
  const scrolled = list.scrollTop;
  refill(list, ...shown.map((e) => listItem(e, chosen)));
  const { offsetTop = 0, offsetHeight = 0 } = list.children[shown.indexOf(chosen)] ?? {};
  list.scrollTop = Math.min(offsetTop, Math.max(scrolled, offsetTop + offsetHeight - list.clientHeight));
  byId("count").textContent = shown.length ? `${start + 1}–${start + shown.length} of ${matches.length}` : "0 of 0";
  const pageAt = (at) => ({ disabled: !matches[at], onclick: () => go({ episode: matches[at].key }) });
  Object.assign(byId("previous"), pageAt(start - PAGE));
  Object.assign(byId("next"), pageAt(start + PAGE));
}

function searchableText(e) {
  const texts = e.segments.flatMap((s) => s.passages?.map((p) => `${p.title} ${p.text}`) ?? s.text);
  return (e.searchable ??= [e.id, e.question, ...e.answers, ...texts].join("\n").toLowerCase());
}

// The episodes that the controls let through, in their order.
function matching() {
  const chosen = (name) => byId(`filter-${name.toLowerCase()}`)?.value;
  const words = chosen("text").trim().toLowerCase();
  const tests = Object.entries(FACETS).flatMap(([name, facet]) => {
    const value = chosen(name);
    return value ? (e) => String(facet(e)).toWellFormed() === value : [];
  });
  if (chosen("outcome")) tests.push(OUTCOMES[chosen("outcome")][1]);
  if (words) tests.push((e) => searchableText(e).includes(words));
  return DATA.episodes.filter((e) => tests.every((test) => test(e))).sort(ORDERS[chosen("order")][1]);
}

function showAddress() {
  // A link to one of the page's sections leaves the choices as they are.
  if (!/^#\w+$/.test(location.hash)) choices = new URLSearchParams(location.hash.split("?").slice(1).join("?"));
  for (const control of byId("filters").querySelectorAll("[name]")) {
    const value = choices.get(control.name) ?? "";
    if (control.value !== value) control.value = value;
    if (control.selectedIndex < 0) control.value = ""; // a link may name what this page lacks
  }
  const [matches, key, focused] = [matching(), choices.get("episode"), document.activeElement?.id];
  const chosen = key ? DATA.episodes.find((e) => e.key === key) : matches[0];
  showList(matches, chosen);
  const absence = key ? "The linked episode is not in this page." : "No episode matches these filters.";
  if (chosen) showEpisode(chosen);
  else refill(byId("episode"), html("p", {}, absence));
  if (focused) byId(focused)?.focus({ preventScroll: true }); // its element may have been replaced
}

// The browser must not restore a control's value itself, since it would do so behind the list's back.
function addControl(label, control) {
  const name = label.toLowerCase();
  filled(control, { id: `filter-${name}`, name, autocomplete: "off" });
  // Typing makes one entry in the history, not one for each letter.
  const isTyping = () => name === "text" && choices.has("text") && !choices.has("episode");
  control.oninput = () => go({ [name]: control.value, episode: "" }, isTyping());
  byId("filters").append(html("label", {}, label, control));
}

function startBrowser() {
  const menu = (options) => html("select", {}, ...options.map(([value, [text]]) => html("option", { value }, text)));
  const all = ["", ["All"]];
  addControl("Text", html("input", { type: "search", placeholder: "Question, answer or passage" }));
  for (const [label, facet] of Object.entries(FACETS)) {
    const values = [...new Set(DATA.episodes.map(facet))];
    const named = values.filter((value) => value !== null).sort((a, b) => (a > b) - (a < b));
    const options = named.map((value) => [String(value).toWellFormed(), [value]]);
    if (values.length > 1) addControl(label, menu([all, ...options]));
  }
  addControl("Outcome", menu([all, ...Object.entries(OUTCOMES)]));
  addControl("Order", menu(Object.entries(ORDERS)));

  const follow = () => {
    showAddress();
    const target = byId(choices.has("episode") ? "episode" : "episodes");
    const { top, bottom } = target.getBoundingClientRect();
    if (location.hash.startsWith("#episodes?") && (top > innerHeight || bottom < 0)) target.scrollIntoView();
  };
  addEventListener("hashchange", follow);
  follow();
}

if (DATA.episodes.length) startBrowser();
