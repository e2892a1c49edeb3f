// Everything that the page shows is set as text. Nothing here parses HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Each cell takes its alignment, and its label on a phone, from its column's heading. */
export function fillTable(body, rows, whenEmpty) {
  const headings = [...body.parentElement.tHead.rows[0].cells];
  const cell = (content, column) => {
    const made = element("td", headings[column].className, content);
    if (column && !headings[column].children.length) made.dataset.label = headings[column].textContent;
    return made;
  };
  body.replaceChildren(...rows.map((row) => element("tr", "", ...row.map(cell))));
  if (!rows.length) {
    const only = element("td", "muted", whenEmpty);
    only.colSpan = headings.length;
    body.append(element("tr", "", only));
  }
}

/** Keeps the choice where it is still on offer. */
export function fillSelect(select, names) {
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name)));
  if (names.includes(chosen)) select.value = chosen;
}

/** Calls `show` with the chosen name, at once and on each click. */
export function fillTabs(group, names, show) {
  const choose = (name) => {
    group.dataset.chosen = name;
    for (const tab of group.children) tab.setAttribute("aria-pressed", tab.textContent === name);
    show(name);
  };
  group.replaceChildren(...names.map((name) => button(name, "", () => choose(name))));
  choose(names.includes(group.dataset.chosen) ? group.dataset.chosen : names[0]);
}

export function button(label, className, onClick) {
  const made = element("button", className, label);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

/** Shows why `work` failed in the element `id`. Work that was called off has not failed. */
export async function reporting(id, work) {
  byId(id).textContent = "";
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") byId(id).textContent = error.message;
  }
}

export async function copy(source, trigger) {
  try {
    await navigator.clipboard.writeText(source.textContent);
    trigger.textContent = "Copied";
  } catch {
    // There is no clipboard API on plain HTTP.
    getSelection().selectAllChildren(source);
    trigger.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (trigger.textContent = "Copy"), 1500);
}
