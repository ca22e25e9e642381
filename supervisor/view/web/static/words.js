// Numbers and times as people read them.

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  if (seconds < 9.95) return `${Number(Math.max(seconds, 0).toFixed(seconds < 0.1 ? 2 : 1))} s`;
  const whole = Math.round(seconds);
  if (whole < 120) return `${whole} s`;
  const minutes = Math.floor(whole / 60);
  if (minutes < 120) return `${minutes} min`;
  const hours = Math.floor(minutes / 60);
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

/** In the reader's time zone, with the date unless it is today's. */
export function clock(unixTime) {
  const date = new Date(unixTime * 1000);
  const time = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}

export function size(job) {
  if (!job.rank_count) return job.ended ? "never started" : "no ranks yet";
  return `${count(job.rank_count, "rank")} on ${count(job.node_count, "node")}`;
}

/** A shape for each tone, for those who cannot tell the colours apart. */
export const TONE_MARKS = { good: "✓", warn: "!", bad: "✕", neutral: "–" };

/** The job as it may be shown when the supervisor has been silent for `staleS` seconds. An ending stays true. */
export function aged(job, staleS) {
  if (staleS === null || !job.live) return job;
  return { ...job, live: false, tone: "neutral", title: `Last seen: ${job.title}` };
}
