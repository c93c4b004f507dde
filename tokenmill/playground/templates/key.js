(_, visit) => {
  // A key that outlasts a reload.
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  try {
    return [(sessionStorage.tokenmill ??= key), visit];
  } catch {
    // In another site's frame, as on the Hub, a browser may allow nothing but a partitioned cookie. Its tabs share that.
    const kept = document.cookie.match(/(?:^|; )tokenmill=([\d-]+)/)?.[1] ?? key;
    document.cookie = `tokenmill=${kept}; Secure; SameSite=None; Partitioned`;
    return [kept, visit];
  }
}
