// Calls to the hub. Addresses are relative, so the page works under any prefix.

/** Fires "refused", with the error as its detail, when the hub no longer knows the reviewer. */
export const access = new EventTarget();

export function withQuery(path, values) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value)).toString();
  return query ? `${path}?${query}` : path;
}

export const get = (path, query = {}) => call(withQuery(`review/${path}`, query));

export function post(path, body = {}) {
  const headers = { "Content-Type": "application/json", "X-Agentdock-Hub": "1" };
  return call(path, { method: "POST", headers, body: JSON.stringify(body) });
}

async function call(path, options) {
  const response = await fetch(`api/v1/${path}`, options).catch(() => {
    throw new Error("The hub can't be reached.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok) return body;
  const error = new Error(body?.message ?? `The hub answered with status ${response.status}.`);
  error.code = body?.code;
  if (["not_signed_in", "not_admitted"].includes(error.code)) {
    access.dispatchEvent(new CustomEvent("refused", { detail: error }));
  }
  throw error;
}

/**
 * Load now and every two seconds while the tab shows, until `signal` aborts. Returns a function that loads at once.
 * Only the latest request is shown, however late an earlier one is answered.
 */
export function poll(signal, load, show, fail) {
  let latest = 0;
  let timer;
  async function again() {
    clearTimeout(timer);
    const turn = ++latest;
    if (signal.aborted) return;
    const [{ value, reason }] = await Promise.allSettled([load()]);
    if (turn !== latest || signal.aborted) return;
    timer = setTimeout(() => document.hidden || again(), 2000);
    reason ? fail(reason) : show(value);
  }
  document.addEventListener("visibilitychange", () => document.hidden || again(), { signal });
  again();
  return again;
}

/** Follow a stream while the tab shows, since a browser has few connections for each host. */
export function follow(signal, path, { onopen, onmessage }) {
  let source;
  let timer;
  function connect() {
    source?.close();
    clearTimeout(timer);
    if (signal.aborted || document.hidden) return;
    source = new EventSource(`api/v1/review/${path}`);
    source.onopen = onopen;
    source.onmessage = (event) => onmessage(JSON.parse(event.data));
    source.onerror = () => {
      source.close();
      timer = setTimeout(connect, 2000);
    };
  }
  document.addEventListener("visibilitychange", connect, { signal });
  signal.addEventListener("abort", connect);
  connect();
}
