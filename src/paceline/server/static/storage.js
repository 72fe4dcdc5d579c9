// What outlives a reload. A browser may forbid storage, and the page then works without it.

function shelf(area) {
  return {
    get(name) {
      try {
        return JSON.parse(window[area].getItem(`paceline.${name}`));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[area].setItem(`paceline.${name}`, JSON.stringify(value));
      } catch (error) {
        console.warn(`The ${name} will not outlive this page:`, error);
      }
    },
  };
}

export const forThisTab = shelf("sessionStorage");
export const forThisBrowser = shelf("localStorage");
