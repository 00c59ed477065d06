// Requests to the viewer, which survive a dropped connection such as an interrupted SSH tunnel.
const RETRY_DELAY_MS = 1000;
const REQUEST_TIMEOUT_MS = 60_000; // a stalled tunnel never closes its connections
let retryingRequestCount = 0;

function countRetryingRequests(change) {
  retryingRequestCount += change;
  setStatus("connection-warning", retryingRequestCount && "No connection to wsitool view. Retrying…");
}

// Return the body of the response as `blob`, and its `mediaType`. Retry until the server responds,
// and throw the server's message if the status is an error.
async function fetchWithRetry(url, options = {}) {
  for (let attempt = 0; ; attempt++) {
    let response, blob;
    try {
      response = await fetch(url, { ...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
      blob = await response.blob();
    } catch {
      if (attempt === 0) countRetryingRequests(1);
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      continue;
    }
    if (attempt > 0) countRetryingRequests(-1);
    if (!response.ok) throw new Error(await blob.text());
    return { blob, mediaType: response.headers.get("content-type") };
  }
}

const fetchJson = async (url, options) => JSON.parse(await (await fetchWithRetry(url, options)).blob.text());
