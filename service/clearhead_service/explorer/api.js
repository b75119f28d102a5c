// The server's routes. URLs are relative to this file, so the page also works under a proxy's path.

const STORAGE_KEY = "clearhead-api-key";
const getRouteUrl = (route) => new URL(`../${route}`, import.meta.url);

export const getApiKey = () => sessionStorage.getItem(STORAGE_KEY);
export const setApiKey = (key) => sessionStorage.setItem(STORAGE_KEY, key);

export class AuthenticationError extends Error {}

async function sendRequest(route, body, signal) {
  const response = await fetch(getRouteUrl(route), {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(getApiKey() && { Authorization: `Bearer ${getApiKey()}` }) },
    body: JSON.stringify(body),
    signal,
  }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server is unreachable. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new AuthenticationError(getApiKey() ? "The server rejected this API key." : "This server needs an API key.");
  }
  const errorBody = await response.json().catch(() => null); // a proxy's error may not be JSON
  throw new Error(errorBody?.error?.message ?? `The server responded with status ${response.status}.`);
}

export const getInfo = async () => (await sendRequest("info")).json();
export const getAttention = async (body, signal) => (await sendRequest("attention", body, signal)).json();

/** Yields the events of a streamed /generate. */
export async function* streamGeneration(body, signal) {
  const response = await sendRequest("generate", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.finish_reason) return;
    }
  }
  throw new Error("The response stream ended without a finish_reason.");
}

/** Returns a command for a POSIX shell. It contains the API key's environment variable, never its value. */
export function formatCurlCommand(route, body) {
  const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoteForShell(getRouteUrl(route).href)}`,
    "-H 'Content-Type: application/json'",
    ...(getApiKey() ? ['-H "Authorization: Bearer $CLEARHEAD_API_KEY"'] : []),
    `-d ${quoteForShell(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}
