"""What a model writes: Markdown, maths, and copying it."""

from collections.abc import Callable

from chat_page import ChatPage, in_both_browsers
from playwright.sync_api import expect

# The HTML is what CommonMark's rules give.
MARKDOWN = {
    "# A *b*\ntext": "<h1>A <em>b</em></h1><p>text</p>",
    "A\n===\nB\n---": "<h1>A</h1><h2>B</h2>",
    "&copy; &#35; &lt;b&gt;": "<p>© # &lt;b&gt;</p>",
    "***a** b* ~~c~~ `` ` `` \\*": "<p><em><strong>a</strong> b</em> <del>c</del> <code>`</code> *</p>",
    "snake_case_name, 2 * 3 * 4, **open": "<p>snake_case_name, 2 * 3 * 4, **open</p>",
    "**Note:** `a*b*c`": "<p><strong>Note:</strong> <code>a*b*c</code></p>",
    "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li>b</li></ul></li><li><p>c</p></li></ol>',
    "> a\n> > b\n\n---": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    r"\(\nosuch{a}\)": r"<p><code>\(\nosuch{a}\)</code></p>",
}
# Shows each text whole, and in four growing parts.
RENDER = """async (texts) => {
    const { showMarkdown } = await import("./page/markdown.js");
    const show = async (container, text) => {
        // A text that is asked for later is parsed no sooner.
        const marker = document.createElement("div");
        showMarkdown(container, text);
        showMarkdown(marker, "x");
        await new Promise((done) => new MutationObserver(done).observe(marker, { childList: true }));
    };
    return Promise.all(texts.map(async (text) => {
        const [whole, streamed] = [document.createElement("div"), document.createElement("div")];
        await show(whole, text);
        for (const part of [1, 2, 3, 4]) await show(streamed, text.slice(0, (text.length * part) / 4));
        return [whole, streamed].map((it) => it.innerHTML.replaceAll(' dir="auto"', ""));
    }));
}"""


def test_markdown_is_the_same_whole_and_streamed(chat: ChatPage) -> None:
    assert chat.page.evaluate(RENDER, list(MARKDOWN)) == [
        [html, html] for html in MARKDOWN.values()
    ]
    # None may overflow the stack or hang.
    hostile = [
        unit * 20_000 + "x" for unit in ("> ", "- ", "*a ", "[", "`", "[a](", "http://", "a|")
    ]
    for text in hostile:
        [[whole, streamed]] = chat.page.evaluate(RENDER, [text])
        assert whole == streamed and "x" in whole


@in_both_browsers
def test_code_maths_and_arabic_are_laid_out_and_nothing_becomes_markup(
    chat: ChatPage, trap: str
) -> None:
    parts = [
        "    indented *code*",
        "\\[\n\\frac{a}{b}\n=\n\\begin{pmatrix} 1 & 2 \\\\ 3 & 4 \\end{pmatrix}\n\\]",
        "| $|x|$ |\n|---|",
        "مرحبا بالعالم!",
        f"<img src={trap}> <script>alert(1)</script> [a](javascript:alert(1)) ![b]({trap}/i)",
        r"$\text{<img src=x>}$",
        "```<b>\n</code><i>\n```",
    ]
    content = chat.exchange("Write", "\n\n".join(parts))
    expect(content.locator("pre")).to_have_text(["indented *code*", "</code><i>"])
    expect(content.locator("math mtd")).to_have_text(["1", "2", "3", "4"])
    expect(content.locator("th math")).to_have_text("|x|")
    above, below = (content.locator("mfrac mi").nth(at).bounding_box() for at in (0, 1))
    assert above and below and above["y"] + above["height"] <= below["y"]
    expect(content.get_by_text("مرحبا")).to_have_css("direction", "rtl")
    expect(content.get_by_text("<script>alert(1)</script>")).to_have_css("direction", "ltr")
    expect(content.locator("img, script, b, i")).to_have_count(0)
    assert content.locator("a").evaluate_all("all => all.map(a => a.protocol)") == ["http:"] * 2


def test_a_reply_is_readable_while_it_cannot_be_parsed(chat: ChatPage) -> None:
    chat.page.route("**/page/markdown", lambda route: route.abort())
    content = chat.exchange("Write", "*Plain* <b>")
    expect(content).to_have_text("*Plain* <b>")
    chat.page.unroute("**/page/markdown")
    expect(chat.exchange("Again", "*Parsed*").locator("em")).to_have_text("Parsed")
    expect(chat.page.locator("em")).to_have_text(["Plain", "Parsed"])


def test_code_is_copied_as_it_streams_outside_a_secure_context(
    open_page: Callable[..., ChatPage],
) -> None:
    chat = open_page()
    chat.visit(chat.proxy.url.replace("127.0.0.1", "kiln.test"))
    assert chat.page.evaluate("[isSecureContext, 'clipboard' in navigator]") == [False, False]
    stream = chat.ask("Write").write("```python\none = 1\n")
    chat.button("Copy the code").hover()
    chat.page.mouse.down()
    stream.write("two = 2\n")
    expect(chat.last.locator("pre")).to_contain_text("two = 2")
    chat.page.mouse.up()
    expect(chat.button("Copy the code").locator("use")).to_have_attribute("href", "#i-done")
    chat.field.press("ControlOrMeta+V")
    expect(chat.field).to_have_value("one = 1\ntwo = 2")
