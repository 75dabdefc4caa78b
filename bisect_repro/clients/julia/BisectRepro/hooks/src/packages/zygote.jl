# Zygote: every gradient goes through `pullback`, and it differentiates each call with `_pullback`.

function hook_zygote(Zygote::Module)
    @eval begin
        # Zygote cannot differentiate the `catch` in a hooked call. The hook on `pullback` cleans up after an error.
        function $Zygote._pullback(context::$Zygote.AContext, ::Hooked{H,id}, call::Vararg{Any,N}) where {H,id,N}
            is_on(H()) || return $Zygote._pullback(context, Original{id}(), call...)
            begun = guarded(before_in_main_task, H(), call)
            result, back = $Zygote._pullback(context, Original{id}(), call...)
            guarded(after, begun, result)
            return result, Tapped(begun, back)
        end

        function (tapped::Tapped)(lazy)
            gradient = $Zygote.unthunk_tangent(lazy)
            guarded(look_at_gradient, tapped.begun, gradient)
            return tapped.back(gradient)
        end

        # In a gradient of a gradient, Zygote meets the two methods above.
        $Zygote._pullback(::$Zygote.AContext, ::typeof(guarded), arguments...) = guarded(arguments...), Returns(nothing)
    end
    hook_function(Zygote, :pullback, ForwardPass(), Any, Zygote.AContext)
    hook_function(Zygote, :pullback, ForwardPass(), Any, Zygote.Params)
end

"A pullback that records the gradient that it is given."
struct Tapped{B}
    begun::Any
    back::B
end
