/* Every output runs this script, and only the first has an effect. It is sent on one line, so it needs its
   semicolons, and comments of this kind. */
if (!customElements.get('lk-player')) {
  const ANSWER_MS = 1500, SILENCE_MS = 8000, REACTION_MS = 3000;
  const on = (type, selector, handle) => document.addEventListener(type, event => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  }, true);

  /* A busy or dead kernel can't say so. Whenever the reader comes near, ask it to replace a mark. */
  const ask = live => {
    const mark = live.querySelector('.lk-answer');
    live.querySelector('.lk-ask').click();
    setTimeout(() => mark.classList.add('lk-unanswered'), ANSWER_MS);
  };
  on('pointerenter', '.lk-live', (live, event) => event.target == live && ask(live));
  on('pointerdown', '.lk-live', ask);
  on('keydown', '.lk-live', ask);
  const kernelListens = element =>
    element.closest('.lk-live:not(.jupyter-widgets-disconnected, :has(.lk-busy, .lk-unanswered, .lk-silent))');

  /* A link is an element with data-pick, or a box whose tooltip starts with an option of the view's menu. */
  const LINK = '.lk-frames :is([data-pick], .lk-tips path)';
  const formOf = link => link.closest('.lk-frames').firstElementChild;
  const choicesOf = link => link.dataset.pick
    ? JSON.parse(link.dataset.pick)
    : {[formOf(link).dataset.menu]: link.textContent.split('\n')[0]};
  const savedFrame = link => {
    const buttons = [...formOf(link).elements];
    const wanted = JSON.stringify({...choicesOf(buttons.find(button => button.checked)), ...choicesOf(link)});
    return buttons.find(button => JSON.stringify(choicesOf(button)) == wanted);
  };
  const tellKernel = link => {
    const input = link.closest('.lk-view')?.querySelector('.lk-picked input');
    if (!input) return;
    input.value = JSON.stringify(choicesOf(link));
    input.dispatchEvent(new Event('change', {bubbles: true}));
  };
  on('pointerover', LINK, link => link.classList.toggle('lk-link', !!(savedFrame(link) || kernelListens(link))));
  on('click', LINK, link => {
    /* The kernel hears of a saved frame too, so that its controls match the picture when they come back. */
    if (link.type == 'radio') tellKernel(link);
    else if (savedFrame(link)) savedFrame(link).click();
    else if (kernelListens(link)) tellKernel(link);
  });

  /* A second interrupt would end the run without saving. So JupyterLab gets another click only if the kernel
     still offers Stop well after the first, as it does when the reader has declined JupyterLab's question. */
  let interruptedAt = -Infinity, pulseAt = 0;
  on('click', '.lk-stop', (button, event) => {
    if (button.dataset.commandlinkerCommand) {
      if (pulseAt < interruptedAt + REACTION_MS) return event.stopPropagation();
      interruptedAt = performance.now();
    }
    button.closest('.lk-live').querySelector('.lk-ask-to-stop').click();
  });
  /* Only JupyterLab and Notebook 7 have this element, and only they let a button interrupt the kernel. */
  if (document.getElementById('jupyter-config-data')) document.documentElement.dataset.lkInterrupts = '';

  /* The kernel replaces this element every second while a run goes on. One that stays is out of date. */
  customElements.define('lk-pulse', class extends HTMLElement {
    constructor() {
      super();
      pulseAt = performance.now();
      setTimeout(() => this.classList.add('lk-silent'), SILENCE_MS);
    }
  });

  customElements.define('lk-player', class extends HTMLElement {
    constructor() {
      super();
      this.addEventListener('input', () => this.show(+this.slider.value, false));
      this.addEventListener('click', ({target}) => {
        const at = +this.slider.value;
        if (target.dataset.move) this.show(at + +target.dataset.move, false);
        else if (target.matches('.lk-play')) this.show(at < +this.slider.max ? at : 0, !this.timer);
      });
    }

    get slider() { return this.querySelector('.lk-transport input'); }

    /* A live view keeps the reader's place when the kernel draws it again. */
    connectedCallback() {
      const place = this.closest('.lk-view')?.lkPlace;
      if (place && this.offsetParent) this.show(place.at, place.isPlaying);
    }

    disconnectedCallback() { clearTimeout(this.timer); }

    show(position, isPlaying) {
      this.slider.value = position;
      const at = +this.slider.value, last = +this.slider.max;
      isPlaying &&= at < last && !!this.offsetParent;
      for (const element of this.querySelectorAll('[data-during]')) {
        const [from, to] = element.dataset.during.split(' ').map(Number);
        element.toggleAttribute('data-off', at < from || at > to);
      }
      this.style.setProperty('--lk-at', at);
      this.querySelector('.lk-transport output').value = `${at + 1} / ${last + 1}`;
      this.querySelector('.lk-play').textContent = isPlaying ? 'Pause' : 'Play';
      clearTimeout(this.timer);
      this.timer = isPlaying && setTimeout(() => this.show(at + 1, true), 1000 * this.dataset.seconds);
      const view = this.closest('.lk-view');
      if (view) view.lkPlace = {at, isPlaying};
    }
  });
}
