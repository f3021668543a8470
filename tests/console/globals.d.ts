/** What `setChildren` accepts: nodes and strings in nested arrays. Falsy values are omitted. */
type Content = Node | string | false | 0 | null | undefined | Content[];

/** The element type of a selector of `createElement`, such as "input.large". */
type ElementOf<Selector extends string> = Selector extends `${infer TagName}.${string}`
  ? ElementOf<TagName>
  : Selector extends keyof HTMLElementTagNameMap
    ? HTMLElementTagNameMap[Selector]
    : HTMLElement;

/** The properties that `createElement` sets on an element. `list` and `aria-*` become attributes. */
type ElementProperties<E> = Partial<Omit<E, "style" | "list">> & {
  style?: Partial<CSSStyleDeclaration>;
  list?: string;
  [attribute: `aria-${string}`]: string | boolean | undefined;
};

/** Returns a page's content. `signal` aborts when the page is replaced. */
type PageRenderer = (query: URLSearchParams, signal: AbortSignal) => Promise<Content>;

/** The routes whose response is a change, or has one. */
type ChangeRoute = {
  [R in keyof Api.Routes]: "request_id" extends keyof Api.Routes[R]["request"] ? R : never;
}[keyof Api.Routes];
