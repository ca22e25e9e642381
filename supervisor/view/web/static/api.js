// Asks the supervisor. The token stays in this tab, and travels only in a header.

const TOKEN_KEY = "nccl-supervisor-token";
const TIMEOUT_MS = 5000; // A frozen supervisor accepts a connection and never answers.

export class Refused extends Error {}
export class Missing extends Error {}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token.trim());
export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);

export async function ask(route, query = {}) {
  const token = sessionStorage.getItem(TOKEN_KEY) ?? "";
  if (!/^[!-~]+$/.test(token)) throw new Refused(); // fetch() would fail on it as if the network were down.
  const answer = await fetch(`api/${route}?${new URLSearchParams(query)}`, {
    headers: { Authorization: `Bearer ${token}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (answer.status === 401) throw new Refused();
  if (answer.status === 404) throw new Missing();
  if (!answer.ok) throw new Error(`the supervisor answered ${answer.status}`);
  return answer.json();
}
