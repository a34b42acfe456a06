//! Reads and rewrites the syntax tree of a Go template.

use std::collections::HashSet;

use gotmpl::parse::{
    ActionNode, BranchNode, CommandNode, Expr, ListNode, Node, Number, PipeNode, Pos,
};

use super::functions::{self, BYTES_PER_STEP, LENGTH_FROM, STEP, TEXT, WEIGH};

fn branch_of(node: &mut Node) -> Option<&mut BranchNode> {
    match node {
        Node::If(branch) | Node::Range(branch) | Node::With(branch) => Some(branch),
        _ => None,
    }
}

/// The pipeline that a node evaluates itself.
fn pipe_of(node: &mut Node) -> Option<&mut PipeNode> {
    match node {
        Node::Action(action) => Some(&mut action.pipe),
        Node::Template(call) => call.pipe.as_mut(),
        node => branch_of(node).map(|branch| &mut branch.pipe),
    }
}

/// The lists directly within a node.
fn lists_of(node: &mut Node) -> Vec<&mut ListNode> {
    match node {
        Node::List(list) => vec![list],
        node => branch_of(node).map_or_else(Vec::new, |branch| {
            let body = std::iter::once(&mut branch.body);
            body.chain(&mut branch.else_body).collect()
        }),
    }
}

/// Visits a pipeline's commands, those in parentheses before the one that holds them.
fn each_command(pipe: &mut PipeNode, visit: &mut dyn FnMut(&mut CommandNode)) {
    for command in &mut pipe.commands {
        for mut argument in &mut command.args {
            while let Expr::Chain(_, inner, _) = argument {
                argument = inner;
            }
            if let Expr::Pipe(_, inner) = argument {
                each_command(inner, visit);
            }
        }
        visit(command);
    }
}

fn each_argument(pipe: &mut PipeNode, mut visit: impl FnMut(&Expr)) {
    each_command(pipe, &mut |command| {
        command.args.iter().for_each(&mut visit)
    });
}

/// Whether a node's own pipeline has a field of the dot whose path starts with `name`.
fn reads(node: &mut Node, name: &str) -> bool {
    let mut is_read = false;
    if let Some(pipe) = pipe_of(node) {
        each_argument(pipe, |argument| {
            is_read |= matches!(argument, Expr::Field(_, path) if path[0] == name);
        });
    }
    is_read
}

/// The names of all fields, in lower case.
pub fn names(list: &mut ListNode) -> HashSet<String> {
    let mut found = HashSet::new();
    for node in &mut list.nodes {
        if let Some(pipe) = pipe_of(node) {
            each_argument(pipe, |argument| {
                if let Expr::Field(_, path) | Expr::Variable(_, _, path) = argument {
                    found.extend(path.iter().map(|name| name.to_lowercase()));
                }
            });
        }
        found.extend(lists_of(node).into_iter().flat_map(names));
    }
    found
}

/// Whether a loop over the messages has `.Thinking` in a list that begins and ends with text. That
/// is how Ollama recognises the tags around reasoning.
pub fn has_thinking_tags(root: &mut ListNode) -> bool {
    fn visit(list: &mut ListNode, is_in_messages: bool, has_tags: &mut [bool; 2]) {
        let is_tag = |node: Option<&Node>| match node {
            Some(Node::Text(node)) => Some(!node.text.trim().is_empty()),
            _ => None,
        };
        let ends = [is_tag(list.nodes.first()), is_tag(list.nodes.last())];
        for node in &mut list.nodes {
            if is_in_messages && reads(node, "Thinking") {
                *has_tags = [0, 1].map(|end| ends[end].unwrap_or(has_tags[end]));
            }
            let is_in_messages = match node {
                Node::Range(_) => reads(node, "Messages"),
                _ => is_in_messages,
            };
            for list in lists_of(node) {
                visit(list, is_in_messages, has_tags);
            }
        }
    }
    let mut has_tags = [false; 2];
    visit(root, false, &mut has_tags);
    has_tags == [true; 2]
}

/// Removes all that follows the first action which prints `.Response`. Returns whether there is one.
pub fn cut_after_response(list: &mut ListNode) -> bool {
    let has_response = |node: &mut Node| {
        if let Node::Action(_) = node {
            return reads(node, "Response");
        }
        let mut lists = lists_of(node).into_iter();
        let is_cut = lists.any(cut_after_response);
        lists.for_each(|later| later.nodes.clear());
        is_cut
    };
    let last = list.nodes.iter_mut().position(has_response);
    last.inspect(|last| list.nodes.truncate(last + 1)).is_some()
}

fn call(pos: Pos, function: &str, arguments: impl IntoIterator<Item = Expr>) -> CommandNode {
    let function = Expr::Identifier(pos, function.into());
    let args = std::iter::once(function).chain(arguments).collect();
    CommandNode { pos, args }
}

fn pipeline(command: CommandNode) -> PipeNode {
    PipeNode {
        pos: command.pos,
        decl: Vec::new(),
        commands: vec![command],
        is_assign: false,
    }
}

/// Makes every list pay for its steps before it runs, and every action print as Go would. The error
/// names a function that does not exist.
pub fn instrument(list: &mut ListNode) -> Result<(), String> {
    let (mut steps, mut unknown) = (1, None);
    for node in &mut list.nodes {
        steps += 1;
        if let Node::Template(call) = node {
            steps += call.name.len() / BYTES_PER_STEP;
        }
        if let Some(pipe) = pipe_of(node) {
            each_argument(pipe, |mut argument| {
                steps += cost(argument);
                while let Expr::Chain(_, inner, _) = argument {
                    argument = inner;
                }
                if let Expr::Identifier(_, name) = argument
                    && !functions::exists(name)
                {
                    unknown = Some(name.clone());
                }
            });
            each_command(pipe, &mut rewrite);
        }
        if let Node::Action(ActionNode { pos, pipe }) = node
            && pipe.decl.is_empty()
        {
            pipe.commands.push(call(*pos, TEXT, []));
        }
        lists_of(node).into_iter().try_for_each(instrument)?;
    }
    if let Some(name) = unknown {
        return Err(format!("the function {name} is not defined"));
    }
    let pos = list.pos;
    let steps = Expr::Number(pos, Number::Int(steps as i64));
    let pipe = pipeline(call(pos, STEP, [steps]));
    list.nodes.insert(0, Node::Action(ActionNode { pos, pipe }));
    Ok(())
}

fn cost(argument: &Expr) -> usize {
    let of_name = |name: &str| 1 + name.len() / BYTES_PER_STEP;
    let of_path = |path: &[gotmpl::parse::SmolStr]| path.iter().map(|it| of_name(it)).sum();
    match argument {
        Expr::Field(_, path) => of_path(path),
        Expr::Variable(_, name, path) => of_name(name) + of_path(path),
        Expr::Chain(_, inner, path) => cost(inner) + of_path(path),
        Expr::String(_, text) => of_name(text),
        _ => 1,
    }
}

fn rewrite(command: &mut CommandNode) {
    let pos = command.pos;
    let [Expr::Identifier(_, function), arguments @ ..] = &mut command.args[..] else {
        return;
    };
    match (function.as_str(), arguments) {
        // Nearly every template finds the last message by `len (slice $.Messages $i)`. The crate
        // copies a slice, which would take time in the square of the conversation's length.
        ("len", [Expr::Pipe(_, PipeNode { decl, commands, .. })]) if decl.is_empty() => {
            if let [CommandNode { args, .. }] = &commands[..]
                && let [Expr::Identifier(_, inner), list, start] = &args[..]
                && inner == "slice"
            {
                *command = call(pos, LENGTH_FROM, [list.clone(), start.clone()]);
            }
        }
        // These take time in the length of their strings, unless one is a literal, which is paid for.
        ("eq" | "ne" | "lt" | "le" | "gt" | "ge" | "index", arguments) => {
            let is_literal = |it: &Expr| matches!(it, Expr::String(..) | Expr::Number(..));
            if arguments.len() != 2 || !arguments.iter().any(is_literal) {
                for argument in arguments {
                    let inner = std::mem::replace(argument, Expr::Nil(pos));
                    *argument = Expr::Pipe(pos, pipeline(call(pos, WEIGH, [inner])));
                }
            }
        }
        _ => {}
    }
}
